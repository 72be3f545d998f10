"""Limits on size. A data set is held whole in memory, and on the device."""

from lrpilot.errors import UserError

MAX_DECODED_BYTES = 8 * 2**30
MAX_MEMBER_BYTES = 512 * 2**20  # one file of a named data set, unpacked
MAX_IMAGES = 2_000_000
MAX_CLASSES = 100_000


def check_decoded_size(size: int, cure: str = "Use a sample of it.") -> None:
    if size > MAX_DECODED_BYTES:
        raise UserError(
            f"it takes at least {size / 2**30:.1f} GiB in memory, and the limit is "
            f"{MAX_DECODED_BYTES / 2**30:g} GiB. {cure}"
        )
