"""The emulated device under torch's own operators."""

import _thread
import ctypes
import os
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional


def syncs_of(function):
    from tests.emulator import counters

    before = counters.snapshot()["syncs"]
    function()
    return counters.snapshot()["syncs"] - before


def mixed_work(device):
    x = torch.linspace(-2, 2, 24).view(4, 6).to(device)
    index = torch.tensor([2, 0], device=device)
    y = functional.linear(x, x).T.reshape(2, 8).half().float()
    x[:, 1::2] += 1
    x[index] = x[index].flip(0) * 2
    x[1, 2] = 7
    x[x < 0] = -1
    torch.add(x[0], x[1], out=x[3])
    x.T[:2].copy_(x.T[4:])
    x.scatter_add_(1, index.expand(4, 2), x[:, :2].clone())
    return [
        *(y, x, x[x > 1], x.nonzero(), *x.sort(stable=True), x.softmax(-1).cumsum(-1)),
        *(torch.cat((x, x)), torch.where(x > 0, x, 0.0), torch.einsum("ab,cb->ac", x, x)),
        *(index.repeat_interleave(index + 1), index.repeat_interleave(index + 1, output_size=4)),
        *(functional.one_hot(index), functional.embedding(index, x), functional.pad(x, (0, 2))),
        x.select_scatter(x[0], 0, 1),
        *(torch.searchsorted(index.flip(0), index), x.argmax(-1), x.new_zeros(3), index // 2),
    ]


@pytest.mark.parametrize("inference", [False, True])
def test_aten_operators_give_the_values_of_the_cpu(inference):
    with torch.inference_mode(inference):
        for found, expected in zip(mixed_work("npu"), mixed_work("cpu"), strict=True):
            assert found.device.type == "npu"
            torch.testing.assert_close(found.cpu(), expected)
        assert torch.equal(found, found.clone())
        assert str(found.flip(0)).startswith("tensor([0, 1]")


def test_fresh_and_reused_memory_holds_nan():
    first = torch.empty(64, device="npu")
    address = first.data_ptr()
    assert first.cpu().isnan().all()
    first.zero_()
    del first
    second = torch.empty(64, device="npu")
    assert second.data_ptr() == address
    assert second.cpu().isnan().all()


def test_free_memory_follows_allocations():
    free, total = torch.npu.mem_get_info()
    block = torch.empty(64 * 2**20, dtype=torch.uint8, device="npu")
    assert total == 2 * 2**30
    assert free - torch.npu.mem_get_info()[0] >= block.nbytes
    del block
    torch.npu.empty_cache()
    assert torch.npu.mem_get_info()[0] == free
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(total + 1, dtype=torch.uint8, device="npu")


def test_an_operator_with_no_reference_is_an_error():
    with pytest.raises(RuntimeError, match=r"npu\.fast_gelu has no reference"):
        torch.ops.npu.fast_gelu(torch.ones(4, device="npu"))


def test_what_a_card_lacks_is_an_error():
    x = torch.ones(4, 4, device="npu")
    for dtype in (torch.float64, torch.float8_e4m3fn):
        with pytest.raises(RuntimeError, match="arithmetic"):
            x.to(dtype)
    with pytest.raises(RuntimeError, match="computes int32 in float32"):
        x.int().add_(x.int(), alpha=2)
    with pytest.raises(RuntimeError, match="CPU fallback is disabled"):
        torch.special.bessel_j0(x)
    with pytest.raises(RuntimeError, match="device"):
        x + torch.ones(4, 4)


def test_threads_are_emulated_and_a_kernel_outside_the_emulator_is_an_error():
    x = torch.ones(2, device="npu")
    with ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: (x + 1).tolist()).result() == [2, 2]
    outcomes = queue.Queue()

    def in_a_raw_thread():
        try:
            outcomes.put(x + 1)
        except RuntimeError as error:
            outcomes.put(error)
        torch.npu.set_device(0)
        outcomes.put((x + 1).tolist())

    _thread.start_new_thread(in_a_raw_thread, ())
    assert "outside the emulator" in str(outcomes.get(timeout=30))
    assert outcomes.get(timeout=30) == [2, 2]


def test_host_syncs_are_counted():
    x = torch.arange(4, device="npu")
    pinned, event = torch.zeros(4, dtype=x.dtype, pin_memory=True), torch.npu.Event()
    event.record()
    for function in (
        *(x[0].item, x.cpu, x.tolist, x.nonzero, event.synchronize, torch.npu.synchronize),
        lambda: bool(x[0]),
        lambda: x[x > 0],
        lambda: x[[0, 1]],
        lambda: x.repeat_interleave(x),
        lambda: torch.ones(4).to("npu", non_blocking=True),
    ):
        assert syncs_of(function) == 1, function
    assert syncs_of(lambda: pinned.copy_(x[x] + 1, non_blocking=True)) == 0
    assert syncs_of(lambda: x.copy_(pinned, non_blocking=True)) == 0
    assert x.tolist() == [1, 2, 3, 4]


def test_counters_name_operators_and_who_synced():
    from tests.emulator import counters

    x = torch.ones(2, 2, device="npu")
    with counters.sync_stacks() as stacks:
        torch.mm(x.T, x)[0, 0].item()
    assert len(stacks) == 1
    assert "test_counters_name_operators_and_who_synced" in stacks[0]
    counted = counters.snapshot()["operators"]
    assert counted == {"aten.ones": 1, "aten.mm": 1, "aten._local_scalar_dense": 1}


def test_calls_for_the_ai_cpu_are_counted():
    from tests.emulator import counters

    few, many = torch.arange(100, device="npu"), torch.arange(101, device="npu")
    wide = torch.zeros(101, 101, dtype=torch.int64, device="npu")
    narrow = wide.int()
    with counters.ai_cpu_stacks() as stacks:
        wide[few, few], narrow[many, many] = few, narrow[many, many]
        narrow.cumsum(0, dtype=torch.int32), narrow.float().sort()
        assert not stacks
        wide[many, many] = many
        narrow[few, few[None]] = narrow[few[:, None], few][:1]
        few << 1, few >> 1, narrow.cumsum(0), few.sort()
    names = ("index", "__lshift__", "__rshift__", "cumsum", "sort")
    expected = {"aten.index_put_": 2} | {f"aten.{name}": 1 for name in names}
    assert counters.snapshot()["ai_cpu"] == expected
    assert len(stacks) == 7
    assert "wide[many, many] = many" in stacks[0]


def test_generators_repeat_with_their_state():
    def draw(generator=None):
        return torch.empty(8, device="npu").exponential_(generator=generator).tolist()

    generator = torch.Generator("npu").manual_seed(3)
    first, state = draw(generator), generator.get_state()
    second = draw(generator)
    assert first != second
    assert draw(generator.set_state(state)) == second
    torch.manual_seed(3)
    assert draw() == first
    assert torch.rand(8, device="npu").tolist() != torch.rand(8, device="npu").tolist()


def test_operators_defined_in_python_run_on_the_emulator():
    library = torch.library.Library("emulator_test", "DEF")
    library.define("double(Tensor(a!) x) -> ()")
    library.impl("double", lambda x: (x.mul_(2), None)[1], "PrivateUse1")

    @torch.library.custom_op("emulator_test::upload", mutates_args=())
    def upload(x: torch.Tensor) -> torch.Tensor:
        return x.npu() + 1

    for inference in (False, True):
        with torch.inference_mode(inference):
            x = upload(torch.ones(2))
            torch.ops.emulator_test.double(x)
            assert x.tolist() == [4, 4]


def test_torch_looks_like_a_cpu_build_and_the_chip_like_an_a2():
    assert torch.version.cuda is None
    assert (torch.npu.device_count(), torch.npu.get_device_name()) == (4, "Ascend910B3")
    assert 220 <= torch.npu.utils.get_soc_version() <= 225


def test_the_runtime_answers_without_torch():
    script = "import ctypes as c; n = c.c_uint(); l = c.CDLL('libascendcl.so');"
    script += "l.aclrtGetDeviceCount(c.byref(n)); l.aclrtGetSocName.restype = c.c_char_p;"
    script += "print(n.value, l.aclrtGetSocName().decode())"
    settings = os.environ | {"NPU_EMULATOR_SOC": "Ascend310P3"}
    answer = subprocess.check_output([sys.executable, "-c", script], env=settings, text=True)
    assert answer.split() == ["4", "Ascend310P3"]


def test_visible_devices_end_at_the_first_invalid_entry():
    count = ctypes.c_uint()
    for visible, expected in {"1,3": 2, "0,9,1": 1, "0, 1": 1, "2,1": 0, "": 0}.items():
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = visible
        ctypes.CDLL("libascendcl.so").aclrtGetDeviceCount(ctypes.byref(count))
        assert count.value == expected, visible
