"""torch's modules and optimizers, with the quirks of their copy hooks."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import fastclone
from tests.support import distributed, jit
from tests.support.cases import Net, X
from tests.support.parity import assert_same, each, having, same_copy, same_outcome, same_result

pytestmark = pytest.mark.filterwarnings("ignore")


def used(module, *inputs):
    module(*inputs or [X])
    return module


def without(module, *names):
    for name in names:
        del vars(module)[name]
    return module


def hooked():
    net = Net()
    net.register_forward_pre_hook(lambda *_: None, with_kwargs=True)
    net.register_forward_hook(net.a.extra_repr, always_call=True)
    net.register_full_backward_hook(print)
    net.register_state_dict_post_hook(lambda *_: None)
    net.register_load_state_dict_pre_hook(lambda *_: None)
    net.handle = net.b.register_forward_hook(print)
    return net


def compiled_in_place(module):
    module.compile(backend="eager")
    return module


def layer_used_twice():
    layer = nn.Linear(2, 2)
    return nn.Sequential(layer, nn.ReLU(), layer)


class Slotted(nn.Linear):
    __slots__ = ("scale", "unset")


def parametrized(module, name="weight"):
    return parametrize.register_parametrization(module, name, nn.Identity())


def quantized(module):
    module = nn.Sequential(torch.ao.quantization.QuantStub(), module)
    module.qconfig = torch.ao.quantization.default_qconfig
    return torch.ao.quantization.convert(
        used(torch.ao.quantization.prepare(module), torch.randn(1, 2, 2, 2))
    )


def observed_by_fx():
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    return quantize_fx.prepare_fx(Net().eval(), get_default_qconfig_mapping(), (X,))


def scripted_with_a_tie():
    scripted = jit.script(Net())
    return [scripted.a.weight, scripted]


MODULES = {
    "no parameters": lambda: nn.Sequential(nn.ReLU(), nn.Dropout(), nn.Flatten()).eval(),
    "a layer used twice": layer_used_twice,
    "absent parameters": lambda: nn.BatchNorm1d(2, affine=False, track_running_stats=False),
    "containers": lambda: nn.ModuleDict(
        {"l": nn.ParameterList([torch.ones(1), "x"]), "d": nn.ParameterDict({"w": torch.ones(1)})}
    ),
    "channels last": lambda: nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last),
    "mixed types": lambda: nn.Sequential(Net().half(), Net().double(), nn.BatchNorm1d(2)),
    "hooks": hooked,
    "slots": lambda: having(Slotted(1, 1), scale=[torch.ones(1)]),
    "old module": lambda: without(Net(), "_forward_pre_hooks", "_non_persistent_buffers_set"),
    "old convolution": lambda: without(nn.Conv1d(1, 1, 1), "padding_mode"),
    "old softmax": lambda: without(nn.Softmax(1), "dim"),
    "never initialised": lambda: object.__new__(Net),
    "compiled in place": lambda: compiled_in_place(Net()),
    "decoder layer": lambda: nn.TransformerDecoderLayer(4, 2, 4, activation=nn.GELU()),
    "recurrent": lambda: used(nn.GRU(4, 2, num_layers=2, bidirectional=True)),
    "recurrent and compiled": lambda: compiled_in_place(nn.LSTM(4, 2)),
    "recurrent and parametrized": lambda: parametrized(nn.RNN(4, 2), "weight_hh_l0"),
    "parametrized": lambda: parametrizations.spectral_norm(parametrizations.orthogonal(Net().a)),
    "parametrized with slots": lambda: parametrized(having(Slotted(1, 1), scale=[1])),
    "parametrized and compiled": lambda: compiled_in_place(parametrized(nn.Linear(1, 1))),
    "old spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 2)),
    "old spectral_norm, used": lambda: used(nn.utils.spectral_norm(nn.Linear(4, 2))),
    "compiled with hooks": lambda: having(torch.compile(hooked(), backend="eager"), extra=[1]),
    "compiled graph": lambda: torch.compile(torch.fx.symbolic_trace(Net()), backend="eager"),
    "compiled and parametrized": lambda: torch.compile(parametrized(Net().a), backend="eager"),
    "observed by FX": observed_by_fx,
    "traced": lambda: jit.trace(Net(), X),
    "scripted with a tie": scripted_with_a_tie,
    "quantized convolution": lambda: quantized(nn.Conv2d(2, 2, 1)),
    "quantized linear": lambda: quantized(nn.Linear(2, 2)),
    "state dict": lambda: nn.BatchNorm1d(2).state_dict(),
    "state dict beside its model": lambda: [net := hooked(), net.state_dict(keep_vars=True)],
}


@each(MODULES)
def test_modules(build):
    same_outcome(build())


def test_torchscript_without_grad():
    same_copy(jit.script(Net()), torch.no_grad)


def test_a_recurrent_layer_whose_weight_was_swapped():
    def stale():
        torch.manual_seed(0)
        layer = nn.LSTM(2, 2)
        layer._parameters["weight_ih_l0"] = nn.Parameter(torch.ones(8, 2))
        return layer

    assert_same(None, copy.deepcopy(stale()), fastclone.deepcopy(stale()))


def test_neither_init_nor_setattr_runs_and_no_random_number_is_drawn():
    class Watched(nn.Linear):
        pass

    source, state = Watched(2, 2), torch.get_rng_state()
    Watched.__init__ = Watched.__setattr__ = lambda *_: pytest.fail("called")
    same_copy(source)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_copied_handle_removes_the_copys_hook_only():
    def scenario(deepcopy):
        source = hooked()
        result = deepcopy(source)
        result.handle.remove()
        return len(source.b._forward_hooks), len(result.b._forward_hooks)

    assert same_result(scenario) == (1, 0)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adagrad", "RMSprop", "NAdam", "LBFGS"])
def test_optimizers(name):
    net = Net()
    optimizer = getattr(torch.optim, name)(net.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step(lambda: (loss := net(X).square().sum(), loss.backward())[0])
    for source in (optimizer, optimizer.state_dict(), (net, scheduler), (optimizer, net)):
        same_copy(source)


def test_ddp_on_a_group_of_its_own():
    with distributed.scoped_group():
        distributed.fake_group()
        group = torch.distributed.new_group([0])
        same_outcome(nn.parallel.DistributedDataParallel(Net(), process_group=group))


def test_a_dtensor_with_a_gradient_and_attributes():
    with distributed.scoped_group():
        mesh = distributed.fake_mesh()
        from torch.distributed.tensor import distribute_tensor

        weight, grad = (distribute_tensor(torch.randn(2, 2), mesh) for _ in range(2))
        same_copy(having(nn.Parameter(weight), grad=grad, tags=[1]))
