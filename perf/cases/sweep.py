"""The shapes of the preset sweep, for which no kernel was tuned.

One size changes at a time, because the extremes of the full grid, such as 100,000 x 1,000,000, fit on no GPU.
"""

ROW_COUNTS, CLASS_COUNTS, DIMENSIONS = "1,7,100000", "2,10,1000,50257,1000000", "3,100,4097"
SEGMENTATION_SHAPE = "8x19x512x1024"


def make_case_names(*shapes: str, base_shape: tuple[int, ...]) -> list[str]:
    """Return `shapes` in two dtypes, then `base_shape` strided, with a varying batch and with ten times the rows."""
    base, tenfold_rows = ("x".join(map(str, (factor * base_shape[0], *base_shape[1:]))) for factor in (1, 10))
    return [
        *(f"{shape}/{dtype}" for shape in shapes for dtype in ("float32", "float16")),
        f"{base}/float32/strided=rows",
        f"{base}/float16/strided=columns",
        f"{base}/float32/varying",
        f"{tenfold_rows}/float16",
    ]


LABELED_BATCH = [
    *make_case_names(f"{ROW_COUNTS}x128", f"1024x{DIMENSIONS}", base_shape=(4096, 512)),
    "2048x128/float32/classes=2,10,1000",
]
LM_HEAD = make_case_names(
    f"{ROW_COUNTS}x768x32000", f"1024x768x{CLASS_COUNTS}", f"1024x{DIMENSIONS}x32000", base_shape=(8192, 768, 32000)
)
