"""What the text of a scalar becomes for each user of a recipe's keys."""

import pytest

from onsave.settings.document import parse_document
from onsave.settings.scalars import as_harness_options, as_text, as_trainer_options, as_yaml


@pytest.mark.parametrize(
    ("line", "for_yaml", "for_trainer", "for_harness"),
    [
        ("a: 7", 7, 7, 7),
        ("a: '7'", "7", 7, 7),
        ("a: 010", 8, 10, "010"),
        ("a: 1e-4", "1e-4", 1e-4, "1e-4"),
        ("a: no", False, False, "no"),
        ("a: 'False'", "False", False, False),
        ("a: ['1', 2]", ["1", 2], ["1", 2], [1, 2]),
        ("a: 0x_", "0x_", "0x_", "0x_"),
        ("code_revision: 1.10", 1.1, "1.10", "1.10"),
    ],
)
def test_conversions(line, for_yaml, for_trainer, for_harness):
    block = parse_document(line.encode(), "recipe").content
    converted = [as_yaml(block), as_trainer_options(block), as_harness_options(as_text(block))]
    assert repr([value for each in converted for value in each.values()]) == repr([for_yaml, for_trainer, for_harness])
