"""How much device memory a rank's KV transfers can take."""

from baton_core.layout import Role

CHUNK_BYTES = 128 << 20  # of one message, unless a single page is larger
INBOX_BYTES = 1 << 30
SEND_BUDGET_BYTES = 1 << 30


def transfer_buffer_bytes(role: Role, page_bytes: int, chunk_bytes: int, links: int) -> int:
    """The most that a rank holds in copies of pages. NCCL's own buffers come on top.

    `page_bytes` are the rank's, over all cache groups. `chunk_bytes` are those of a prefill chunk.
    """
    if role == "decode":
        return INBOX_BYTES
    # A link may always send one page, even when the others have taken the budget.
    return max(SEND_BUDGET_BYTES, 2 * chunk_bytes) + links * page_bytes
