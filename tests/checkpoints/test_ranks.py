"""How ranks learn of each other's errors."""

import subprocess
import sys

import pytest

from onsave.base.errors import BadInput
from onsave.checkpoints.ranks import RankGroup, rank
from onsave.state.store_group import StoreGroup
from tests.support import ranks


@pytest.mark.slow
@pytest.mark.parametrize("kind", [RankGroup, StoreGroup])
def test_an_error_on_one_rank_is_raised_on_all(kind):
    def main():
        import torch.distributed as dist

        dist.init_process_group("gloo")
        group = kind()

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
            "values": (group.to_main(rank()), group.from_main("ab" if rank() == 0 else ""), group.gather(rank())),
        }

    first, second = ranks.run(main, world=2)
    assert first["ours"] == second["ours"] == ("BadInput", "bad")
    assert (first["other"], second["other"]) == (("OnsaveError", "rank 1 failed: KeyError(3)"), ("KeyError", "3"))
    assert (first["both"], second["both"]) == (("BadInput", "first"), ("BadInput", "second"))
    assert first["same"] == second["same"] == ("BadInput", "first")
    assert (first["values"], second["values"]) == (([0, 1], "a", [0, 1]), ([], "b", [0, 1]))


def test_a_single_process_imports_no_torch():
    code = (
        "import sys; from onsave.checkpoints import ranks; "
        "assert ranks.on_main(lambda: 7) == 7 and ranks.RankGroup().to_main(7) == [7]; "
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
