import pytest
import torch


def test_the_device_refuses_what_cuda_refuses(device):
    there, here = torch.arange(3.0, device=device), torch.ones(3)
    assert (there + here.to(there)).cpu().tolist() == [1, 2, 3]
    assert there[torch.tensor([2])].device == there.device != here.device
    with pytest.raises(RuntimeError):
        there + here
    with pytest.raises(RuntimeError):
        torch.rand(3, generator=torch.Generator(), device=device)
    with pytest.raises(TypeError):
        there[1:].numpy()
