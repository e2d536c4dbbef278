import pytest
import torch


@pytest.mark.parametrize("count", [0, 4])
@pytest.mark.parametrize(("page_size", "width"), [(3, 7), (16, 400)])
def test_pages_round_trip_through_a_slice_of_the_heads(bf16, reference, count, page_size, width):
    source = torch.randint(256, (9, 4, page_size, width), dtype=torch.uint8)
    taken, placed = (torch.randperm(9)[:count].int() for _ in range(2))
    results = []
    for each in bf16, reference:
        packed, target = source.new_empty(count, 2, page_size, width), torch.zeros_like(source)
        each.copy_pages([source[:, 1:3]], taken, packed.view(-1), gather=True)
        each.copy_pages([target[:, 2:]], placed, packed.view(-1), gather=False)
        results.append((packed, target))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert torch.equal(results[0][1][placed, 2:], source[taken, 1:3])


def test_page_copies_refuse_other_layouts(bf16):
    cache, pages = torch.zeros(3, 2, 4, 8, dtype=torch.uint8), torch.zeros(1, dtype=torch.int32)
    with pytest.raises(ValueError, match="only along its heads"):
        bf16.copy_pages([cache[..., :4]], pages, cache.new_empty(1, 2, 4, 4).view(-1), gather=True)
