import copy

import torch
from hypothesis import given
from hypothesis import strategies as st

from foveal.nn.depthwise import speed_up


@given(st.sampled_from([3, 4, 5, 7]), st.integers(1, 3), st.integers(5, 12), st.integers(5, 12), st.booleans())
def test_outputs_and_gradients_are_pytorch_s_own(side, stride, height, width, bias):
    """Small whole numbers are exact in bf16."""
    torch.manual_seed(0)
    plain = torch.nn.Conv2d(4, 4, side, stride, side // 2, groups=4, bias=bias)
    for parameter in plain.parameters():
        parameter.data = torch.randint_like(parameter, -1, 2)
    speed_up(quick := copy.deepcopy(plain))
    assert (type(quick) is type(plain)) == (side == 3 and stride == 1)
    inputs = torch.randint(-1, 2, (2, 4, height, width)).float().requires_grad_()
    wanted = plain(inputs)
    with torch.autocast("cpu", torch.bfloat16):
        found = quick(inputs).float()
    weights = torch.randint_like(wanted, -1, 2)
    assert torch.equal(found, wanted)
    pairs = ((quick, found), (plain, wanted))
    torch.testing.assert_close(*(torch.autograd.grad(y, [inputs, *m.parameters()], weights) for m, y in pairs))
