"""`average`, held to a mean in float64."""

import collections
import gc
import io
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastclone import CloneError, Snapshot, average, clone, clones, frozen
from tests.inplace.models import each_kind, mean, normed, state
from tests.support.updates import Counted, Holder, assert_same, refused, tied, train, values
from tests.write.test_outside_state import QUANTIZED

pytestmark = pytest.mark.filterwarnings("ignore", "error:fastclone")

INF = torch.inf


@pytest.fixture(params=[list, iter], ids=["at_hand", "one_by_one"])
def offer(request):
    return request.param


def of(*tensors):
    return [{"w": tensor} for tensor in tensors]


@each_kind
@pytest.mark.parametrize("weights", [[5, 0, 2], [-1, 3, 2]], ids=["zero", "negative"])
def test_the_mean_of_each_kind_of_model(make, weights, offer, either_path):
    models = [make() for _ in range(3)]
    for model in models:
        # Extra state has no mean, and so must be equal.
        if isinstance(model, Counted):
            model.history = [1]
    before = [state(model) for model in models]
    expected = mean(before, weights)
    sources = [models[0], Snapshot(models[1]), models[2].state_dict()]
    result = average(offer(sources), weights=weights)
    assert list(result) == list(expected)
    assert_close(state(result), expected)
    for into in (make(), make().state_dict(), models[0]):
        assert_same([state(model) for model in models], before)
        assert average(offer(sources), weights=weights, into=into) is into
        assert_close(state(into), expected)


def test_sources_at_hand_take_one_native_call(native_calls):
    models = [normed() for _ in range(3)]
    for sources in (
        nn.ModuleList(models),
        collections.deque(models),
        dict(enumerate(models)).values(),
    ):
        expected = mean([*map(state, models)], [1] * 3)
        with native_calls(1):
            average(sources, into=models[1])
        assert_close(state(models[1]), expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("form", [nn.Module.state_dict, lambda m: dict(m.named_parameters())])
def test_the_result_is_made_of_ordinary_tensors_of_its_own(mode, form, offer):
    model = tied()
    model.embed.requires_grad_(False)
    before = values(model)
    with mode():
        result = average(offer([form(model)]))
    for tensor in result.values():
        assert (type(tensor), tensor.requires_grad) == (torch.Tensor, False)
        tensor.zero_()
    assert_same(model, before)


def test_ties_and_versions_survive_a_file(offer):
    file = io.BytesIO()
    torch.save(average(offer([Holder(a=tied().half(), b=normed()) for _ in range(2)])), file)
    result = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert result["a.embed.weight"].is_set_to(result["a.head.weight"])
    assert result._metadata["b.1"] == {"version": 2}


def test_a_tie_of_the_first_source_cannot_take_two_means(offer):
    shared = torch.zeros(3)
    sources = [{"a": shared, "b": shared}, {"a": torch.ones(3), "b": torch.full((3,), 3.0)}]
    with pytest.raises(CloneError, match="new values differ"):
        average(offer(sources))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_narrow_floats_are_rounded_once(dtype, offer, either_path):
    # Their sums are exact in float32.
    rows = torch.randint(-100, 100, (16, 70)).div(16).to(dtype)
    exact = rows.double().mean(0)
    result = average(offer(of(*rows)))["w"]
    assert result.dtype == dtype
    assert (result.double() - exact).abs().le((exact.to(dtype).double() - exact).abs() + 1e-5).all()
    wide = average(offer(of(*rows)), into={"w": torch.zeros(70)})["w"]
    assert_close(wide, exact.float())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("weights", [None, [0, 1, 2], [0.1, 0.7, 0], [3, -1, 1e-3], [1e308] * 3])
def test_equal_values_stay_unchanged(dtype, weights, offer, either_path):
    limits = torch.finfo(dtype)
    same = torch.tensor([-INF, INF, limits.min, limits.max, limits.tiny, 0], dtype=dtype)
    same = torch.cat([same, torch.randn(500, dtype=dtype)])
    assert_same(average(offer(of(same, same.clone(), same.clone())), weights=weights)["w"], same)


@pytest.mark.parametrize("at", range(3))
def test_a_source_with_no_weight_has_no_say(at, offer):
    rows, weights = [torch.ones(2), torch.full((2,), 3.0)], [1, 1]
    rows.insert(at, torch.tensor([torch.nan, INF])), weights.insert(at, 0)
    assert average(offer(of(*rows)), weights=weights)["w"].tolist() == [2, 2]


def test_a_tensor_that_is_split_among_threads(offer, either_path):
    sources = [{"a": torch.randn(700_001), "b": torch.randn(33).half()} for _ in range(3)]
    expected = mean(sources, [1, 2, 3])
    assert_close(average(offer(sources), weights=[1, 2, 3], into=sources[2]), expected)


def test_sources_of_different_types_orders_and_wrappers(offer):
    models = [normed(), normed().double(), normed().bfloat16()]
    expected = mean([*map(state, models)], [1] * 3)
    reordered = dict(reversed(models[1].state_dict().items()))
    wrapped = nn.DataParallel(models[2]).state_dict()
    assert_close(dict(average(offer([nn.DataParallel(models[0]), reordered, wrapped]))), expected)
    first = nn.DataParallel(models[0]).state_dict()
    assert list(average(offer([first, *models[1:]]))) == list(first)
    assert_close(state(average(offer([first, *models[1:]]), into=normed())), expected)


@pytest.mark.parametrize(
    "weights",
    [
        np.array([3, 1]),
        [np.float32(0.75), np.array(0.25)],
        torch.tensor([3.0, 1.0], requires_grad=True),
        {"a": 3, "b": 1}.values(),
        [-3, -1],
    ],
)
def test_forms_of_weights(weights):
    assert average(of(torch.zeros(()), torch.ones(())), weights=weights)["w"] == 0.25


@pytest.mark.parametrize(
    ("weights", "error"),
    [
        *((w, ValueError) for w in ([], [1, 1], [1] * 4, [1, INF, 1], [1, torch.nan, 1])),
        *((w, ValueError) for w in ([0, 0, 0], [1, 2, -3], [0.1, 0.2, -0.3])),
        *((w, TypeError) for w in (3, "123", [1, None, 1], {1: 5, 2: 5, 3: 5}, {1, 2, 3})),
    ],
)
def test_bad_weights(weights, error, offer):
    into = normed()
    before = values(into)
    with pytest.raises(error, match="weights"):
        average(offer([normed(), into, normed()]), weights=weights, into=into)
    assert_same(into, before)


@pytest.mark.parametrize(
    ("sources", "into", "error", "complaint"),
    [
        ([], None, ValueError, "sources is empty"),
        (iter([]), None, ValueError, "sources is empty"),
        (nn.Sequential(nn.ReLU()), None, TypeError, "iterable of models"),
        ({"w": torch.ones(1)}, None, TypeError, "iterable of models"),
        (["last.pt"], None, TypeError, "not str"),
        (
            [{"epoch": 1, "model": {"w": torch.ones(1)}}],
            None,
            TypeError,
            "'model' must be a tensor, not dict",
        ),
        (of(np.ones(1)), None, TypeError, "'w' must be a tensor, not ndarray"),
        (of(torch.ones(1)), [torch.ones(1)], TypeError, "into must be"),
    ],
)
def test_bad_sources(sources, into, error, complaint):
    with pytest.raises(error, match=complaint):
        average(sources, into=into)


@pytest.mark.parametrize("key", ["0.bias", "1.num_batches_tracked"])
@pytest.mark.parametrize("fault", ["missing", "extra", "shape", "none"])
@pytest.mark.parametrize("weight", [1, 0])
def test_a_mismatch_names_the_source_and_leaves_into_alone(key, fault, weight, offer):
    into, last = normed(), normed().state_dict()
    value = last.pop(key)
    last |= {
        "missing": {},
        "extra": {key: value, f"{key}2": value.clone()},
        "shape": {key: value.new_ones(9)},
        "none": {key: None},
    }[fault]
    with refused(into, f"(?s)source 2.*{key}"):
        average(offer([into, normed(), last]), weights=[1, 1, weight], into=into)


def test_an_into_that_does_not_fit(offer):
    into = normed()
    into[3] = nn.Linear(6, 3)
    with refused(into, r"3\.weight: shape"):
        average(offer([normed(), normed()]), into=into)


@pytest.mark.parametrize("make", [normed, lambda: tied().half()])
@pytest.mark.parametrize("form", [lambda m: m, nn.Module.state_dict, Snapshot])
def test_two_sources_at_most_are_alive(make, form):
    class Progress:
        """Has a length, as a progress bar does."""

        def __len__(self):
            return 5

        def __contains__(self, item):
            return False

        def __iter__(self):
            return (load() for _ in range(5))

    def load():
        source = form(make())
        saved = source._kept.template if isinstance(source, Snapshot) else source
        saved = saved.state_dict() if isinstance(saved, nn.Module) else saved
        storages.append(weakref.ref(next(iter(saved.values())).untyped_storage()))
        alive.append(sum(storage() is not None for storage in storages))
        return source

    storages, alive = [], []
    gc.disable()
    try:
        average(Progress(), weights=[1, -1, 1, 1, 1])
    finally:
        gc.enable()
    assert len(alive) == 5 and max(alive) <= 2


def test_a_generator_may_train_one_worker_again_and_again():
    def clients():
        for _ in range(3):
            train(worker, torch.optim.SGD(worker.parameters(), 0.1))
            seen.append(state(worker))
            yield worker

    worker, seen = normed(), []
    assert_close(dict(average(clients(), weights=[1, 2, 3])), mean(seen, [1, 2, 3]))


@pytest.mark.parametrize("save", ["save_model", "save_file"])
def test_safetensors_files_with_a_tie(save, offer, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    models, paths = [tied(), tied()], [str(tmp_path / name) for name in "ab"]
    for model, path in zip(models, paths, strict=True):
        getattr(safetensors, save)(model if save == "save_model" else state(model), path)
    expected = mean([*map(state, models)], [1, 1])
    loaded = [*map(safetensors.load_file, paths)]
    safetensors.save_file(average(offer(loaded)), str(tmp_path / "mean"))
    result = safetensors.load_file(tmp_path / "mean")
    assert_close(result, {key: expected[key] for key in loaded[0]})
    for sources in (loaded, [models[0], loaded[1]], [loaded[0], models[1]]):
        assert_close(state(average(offer(sources), into=tied())), expected)


@pytest.mark.parametrize("option", ["share", "drop"])
def test_snapshots_without_the_frozen_base(option, offer):
    model, snapshots, seen = normed(), [], []
    model[0].requires_grad_(False)
    for _ in range(2):
        train(model, torch.optim.SGD(model.parameters(), 0.1))
        snapshots.append(Snapshot(model, **{option: frozen})), seen.append(state(model))
    assert_close(state(average(offer(snapshots), into=model)), mean(seen, [1, 1]))


@pytest.mark.native
def test_what_all_share_is_not_written():
    model = normed()
    pending = model[0].weight.square().sum()
    average(clones(model, 2, share="0"), into=model)
    pending.backward()
    assert_close(model[0].weight.grad, 2 * model[0].weight)


@pytest.mark.parametrize("form", [lambda m: m, nn.Module.state_dict])
@pytest.mark.parametrize("other", [torch.ones(2), torch.zeros(3), None, [0, 0]])
def test_extra_state_must_be_equal_or_skipped(form, other, offer):
    a, b = Counted(), Counted()
    a.history, b.history = torch.zeros(2), other
    with refused(b, "_extra_state: .*skip="):
        average(offer([form(a), form(b)]), into=b)
    assert average(offer([form(a), form(b)]), skip="_extra_state")["_extra_state"].tolist() == [
        0,
        0,
    ]
    expected = (a.bias + b.bias) / 2
    assert average(offer([form(a), form(b)]), into=b, skip="_extra_state").history is other
    assert_close(b.bias, expected)
    b.history = torch.zeros(2)
    assert average(offer([form(a), form(b)]), into=Counted()).history.tolist() == [0, 0]


@pytest.mark.parametrize("kind", QUANTIZED)
def test_packed_weights_must_be_equal(kind, offer):
    make, x = QUANTIZED[kind]
    model, loaded = make(), make()
    twin = clone(model)
    with pytest.raises(CloneError, match=r"has no mean.*skip="):
        average(offer([model, loaded]))
    loaded.load_state_dict(average(offer([model, twin.state_dict()])))
    assert_same(loaded(x), model(x))
    assert_same(average(offer([model.state_dict(), twin]), into=make())(x), model(x))


def coded(codes, scale):
    return Holder(codes=nn.Parameter(torch.tensor(codes, dtype=torch.int8), False), scale=scale)


@pytest.mark.parametrize("weights", [None, [1, 0], [0, 1]])
def test_integer_codes_are_not_taken_from_one_source(weights, offer):
    a, b = coded([1, 2], torch.ones(())), coded([3, 4], torch.zeros(()))
    with refused(a, "codes: .*skip="):
        average(offer([a, b]), weights=weights, into=a)
    b.codes.copy_(a.codes)
    assert average(offer([a, b]))["scale"] == 0.5


@pytest.mark.parametrize("make", [torch.tensor, int, lambda n: torch.tensor([n > 1])])
@pytest.mark.parametrize(("weights", "leader"), [([0, 1, 1], 1), ([0, 0, 2], 2), ([-1, 3, 0], 0)])
def test_a_single_integer_comes_from_the_first_source_that_has_weight(make, weights, leader, offer):
    sources = [{"w": torch.ones(2), "steps": make(n + 1)} for n in range(3)]
    assert average(offer(sources), weights=weights)["steps"] == sources[leader]["steps"]


@pytest.mark.parametrize("order", [1, -1])
def test_none_in_one_source_is_refused_in_either_order(order, offer):
    with pytest.raises(CloneError, match="w: "):
        average(offer(of(None, torch.ones(2))[::order]))
    assert average(offer(of(None, None))) == {"w": None}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("weights", [None, [0.3, 0, 1, 7, 0.01], [0, 2, -0.7, 1, -0.2]], ids=str)
def test_a_list_and_a_generator_give_the_same_bits(dtype, weights, either_path):
    sources = [{"w": torch.randn(5001).to(dtype), "b": torch.randn(3)} for _ in range(5)]
    for make in (lambda: None, lambda: {"w": torch.zeros(5001), "b": torch.zeros(3).half()}):
        results = (average(form(sources), weights=weights, into=make()) for form in (list, iter))
        assert_same(*results)


@pytest.mark.parametrize("skip", ["3", "3.*", nn.Tanh, lambda path, _: path.startswith("3")])
@pytest.mark.parametrize("form", [lambda m: m, Snapshot])
def test_what_is_skipped_stays_in_into_or_comes_from_the_first(skip, form, offer):
    models = [normed() for _ in range(3)]
    for width, model in enumerate(models, 1):
        model[3] = nn.Tanh()
        model[3].head = nn.Linear(6, width)
    bodies = mean([state(model[:3]) for model in models[:2]], [1, 1])
    heads = [{k: v for k, v in state(model).items() if k[0] == "3"} for model in models]
    sources = list(map(form, models[:2]))
    assert_close(dict(average(offer(sources), skip=skip)), bodies | heads[0])
    assert_close(state(average(offer(sources), skip=skip, into=models[2])), bodies | heads[2])


def test_clients_may_send_only_what_they_train(offer):
    server = normed()
    server[0].requires_grad_(False)
    clients = [{k: v for k, v in state(normed()).items() if k[0] != "0"} for _ in range(2)]
    expected = state(server) | mean(clients, [1, 1])
    assert_close(state(average(offer(clients), into=server, skip=frozen)), expected)


def test_a_parameter_whose_name_ends_like_extra_state(offer):
    a, b = (Holder(init_extra_state=nn.Parameter(torch.full((2,), n))) for n in (1.0, 3.0))
    assert average(offer([a, b]))["init_extra_state"].tolist() == [2, 2]


def test_meta_and_lazy_models(offer):
    assert average(offer([nn.Linear(2, 3, device="meta")] * 2))["weight"].is_meta
    with pytest.raises(CloneError, match="not yet initialised"):
        average(offer([nn.Linear(2, 3), nn.LazyLinear(3)]))
