"""The step as a torch operator."""

import ftgen
import pytest
import torch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=DEVICES)
def placed(request, tiny, batch):
    experts = ftgen.Experts(tiny, "cpu" if request.param == "cpu" else "gpu")
    return experts, *(tensor.to(request.param) for tensor in batch[:3])


def test_the_operator_passes_opcheck(placed):
    experts, *arrays = placed
    torch.library.opcheck(torch.ops.ftgen.experts.default, (*arrays, experts._handle, 1, None))


@pytest.mark.parametrize("repeats", [1, 1000])
def test_sliced_arguments_compile_into_one_graph(placed, repeats):
    experts, x, ids, weights = placed
    x, ids, weights = x.repeat(repeats, 2), ids.repeat(repeats, 2), weights.repeat(repeats, 1)

    def block(x, ids, weights):
        return 2 * experts.forward(1, (x + 1)[:, 128:], ids[:, ::2], weights)

    torch.compiler.reset()
    assert torch.equal(torch.compile(block, fullgraph=True)(x, ids, weights), block(x, ids, weights))


@pytest.mark.parametrize("wrap", [lambda call: call, lambda call: torch.compile(call, backend="aot_eager")])
def test_the_backward_pass_raises(placed, wrap):
    experts, x, ids, weights = placed
    plain, x = experts.forward(1, x, ids, weights), x.clone().requires_grad_()
    y = wrap(lambda x: experts.forward(1, x, ids, weights))(x)
    assert torch.equal(y, plain)
    with pytest.raises(ftgen.Error, match="no gradients"):
        (x + y).sum().backward()
