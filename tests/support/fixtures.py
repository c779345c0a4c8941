"""The stored artifacts of earlier formats, and the recipes whose batches were stored with them."""

from pathlib import Path

from tfx_balance import ClassBlocks, ClassRuns, Episodes, Equal, Ratios, SingleClass, Tempered

FORMAT_1 = Path(__file__).parent.parent / "fixtures" / "format-1"
FORMAT_2 = FORMAT_1.with_name("format-2")

RECIPES = [
    Equal(3),
    Equal(18),
    Ratios(10, {"common": 0.55, "small": 0.3, "räre": 0.15}),
    Tempered(16, 0.5),
    ClassBlocks(3, 4),
    SingleClass(8),
    ClassRuns(14, 3),
    Episodes(2, 1, 2),
]
