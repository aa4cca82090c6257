"""How ranks learn of each other's errors."""

import subprocess
import sys

import pytest

from onsave.base.errors import BadInput
from onsave.checkpoints.ranks import RankGroup, rank
from tests.support import ranks


@pytest.mark.slow
def test_an_error_on_one_rank_is_raised_on_all():
    def main():
        import torch.distributed as dist

        dist.init_process_group("gloo")
        group = RankGroup.new_cpu_group()

        def raised(errors, **options):
            def work():
                if errors[rank()]:
                    raise errors[rank()]

            with pytest.raises(Exception) as caught:
                group.on_all(work, **options)
            return type(caught.value).__name__, str(caught.value)

        both = [BadInput("first"), BadInput("second")]
        return {
            "ours": raised([None, BadInput("bad")]),
            "other": raised([None, KeyError(3)]),
            "both": raised(both),
            "same": raised(both, same_error=True),
            "all_true": (group.all_true(True), group.all_true(rank() == 0)),
        }

    first, second = ranks.run(main, world=2)
    assert first["ours"] == second["ours"] == ("BadInput", "bad")
    assert (first["other"], second["other"]) == (("OnsaveError", "rank 1 failed: KeyError(3)"), ("KeyError", "3"))
    assert (first["both"], second["both"]) == (("BadInput", "first"), ("BadInput", "second"))
    assert first["same"] == second["same"] == ("BadInput", "first")
    assert first["all_true"] == second["all_true"] == (True, False)


def test_a_single_process_imports_no_torch():
    code = (
        "import sys; from onsave.checkpoints import ranks; "
        "assert ranks.on_main(lambda: 7) == 7 and ranks.RankGroup.new_cpu_group().all_true(True); "
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
