import torch

from workers import warming


def test_it_keeps_a_bounded_lead_and_changes_nothing(monkeypatch):
    monkeypatch.setattr(warming, "LEAD_BYTES", 2 * 2**21)
    caches = [torch.randn(24, 2**16) for _ in range(2)]  # A slice is 4 blocks, and the lead is 8.
    before, warmer = [cache.clone() for cache in caches], warming.Warmer(caches)

    def num_slices():
        return len(list(iter(warmer.touch_some, False)))

    assert (num_slices(), num_slices()) == (4, 0)
    warmer.num_used = 20
    assert (num_slices(), num_slices()) == (2, 0)
    assert all(map(torch.equal, caches, before))
