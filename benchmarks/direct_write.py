"""Times a conversion beside `dd`, which writes as many bytes straight to the disk."""

from pathlib import Path

from benchmarks.local import MEMORY_LIMIT_MIB
from benchmarks.measure import Measurement, measure
from benchmarks.rounds import Bench, remove, require_equal, shardflow, warm

_BLOCK = 2**22


def beside_dd(
    bench: Bench, title: str, verb: str, source: Path, result: Path, *flags: str, equal_to: Path | None = None
) -> None:
    """The last round's output stays at `result`, and is compared with `equal_to` if that is given."""
    bare = bench.scratch / "bare"

    def convert() -> Measurement:
        remove(*[result] * result.exists())
        warm(source)
        return measure(shardflow(verb, source, result, *flags))

    def write() -> Measurement:
        blocks = sum(path.stat().st_size for path in result.rglob("*") if path.is_file()) // _BLOCK
        taken = measure(["dd", "if=/dev/zero", f"of={bare}", f"bs={_BLOCK}", f"count={blocks}", "oflag=direct"])
        remove(bare)
        return taken

    mine, dd = bench.race(title, {f"shardflow {verb}": convert, "dd of as many bytes": write}, lambda: None)
    if equal_to:
        require_equal(equal_to, result)
    slower = mine.wall_s / dd.wall_s
    bench.target(f"{title} within 1.5 times dd", slower <= 1.5, f"{slower:.2f} times")
    bench.target(f"{title} in at most 512 MiB", mine.peak_mib <= MEMORY_LIMIT_MIB, f"{mine.peak_mib:.0f} MiB")
