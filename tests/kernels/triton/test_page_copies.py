import pytest
import torch

from baton_kernels.gpu.pages import copy_pages
from baton_kernels.gpu.variants import RecordingTarget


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


def test_caches_of_different_widths_are_packed_as_the_reference_packs_them(bf16, reference):
    sources = [torch.randint(256, (5, 1, 4, width), dtype=torch.uint8) for width in (2100, 4, 128)]
    pages = torch.tensor([3, 0, 4], dtype=torch.int32)
    expected, packed = (sources[0].new_empty(3 * 4 * 2232) for _ in range(2))
    reference.copy_pages(sources, pages, expected, gather=True)
    bf16.copy_pages(sources, pages, packed, gather=True)
    assert torch.equal(packed, expected)
    targets = [torch.zeros_like(source) for source in sources]
    bf16.copy_pages(targets, pages, packed, gather=False)
    for source, target in zip(sources, targets, strict=True):
        assert torch.equal(target[pages], source[pages]) and not target[1:3].any()
    with pytest.raises(ValueError, match="3 pages need 26784 flat bytes"):
        bf16.copy_pages(targets, pages, packed[1:], gather=False)


def test_any_number_of_pages_and_caches_takes_one_launch_of_one_variant():
    target = RecordingTarget.for_arch(90)
    layer = [torch.empty(99, 1, 64, width, dtype=torch.uint8, device="meta") for width in (512, 4)]
    for count, layers in [(1, 1), (16, 62), (17, 3)]:
        pages = torch.empty(count, dtype=torch.int32, device="meta")
        data = layer[0].new_empty(count * layers * 64 * 516)
        copy_pages(target, layer * layers, pages, data, gather=True)
    assert len(target.launches) == 3 and len(set(target.launches)) == 1
