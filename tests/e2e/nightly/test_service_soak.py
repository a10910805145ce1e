"""Ten minutes through the router, with a kill every minute. Nothing may pile up."""

import random
import time

import psutil
import pytest

from tests.e2e import deployments, services, traffic
from tests.e2e.tiny_models import VOCAB_SIZE

pytestmark = pytest.mark.host_only

MIB = 2**20
KILLS, KILL_SECONDS = 10, 60
CLIENTS = 4
# Over the second half of the soak, for each of what is never killed.
MAX_GROWTH_MIB = 32


def family(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def resident_mib(processes):
    return sum(process.memory_info().rss for process in processes) // MIB


def test_a_kill_every_minute_leaves_nothing_behind(tiny_model, hosts, tmp_path):
    """Replica 1 is the victim each time, so that replica 0 lives long enough to show a leak."""
    plan = deployments.saved_host_plan(tmp_path, tiny_model("qwen3_moe"), nodes=1, order=range(2))
    draw = random.Random(0)

    def prompt():
        return draw.choices(range(VOCAB_SIZE), k=draw.choice((3, 17, 60, 200)))

    sizes, counts = [], []
    with services.running_service(hosts, plan) as service:
        launcher = psutil.Process(service.launchers[0].process.pid)
        with traffic.steady_load(service.client, CLIENTS, pause=0.3, prompt=prompt) as outcomes:
            for kill in range(KILLS):
                next_at = time.monotonic() + KILL_SECONDS
                victim = family(service.status().replicas[1].pid)
                engine = [one for one in victim if "EngineCor" in one.name()]
                for process in (victim[:1], engine, victim)[kill % 3]:
                    process.kill()
                survivor, _ = service.await_service([0, kill + 1])
                time.sleep(max(0, next_at - time.monotonic()))
                kept = (family(survivor.pid), family(service.status().router.pid), [launcher])
                sizes.append([resident_mib(processes) for processes in kept])
                host = hosts[0]
                counts.append(tuple(map(len, (host.processes(), host.shared_files()))))
        service.assert_stops_cleanly()
    print(f"lost {len(traffic.lost(outcomes))} of {len(outcomes)}; MiB {sizes}; counts {counts}")
    traffic.assert_only_begun_streams_were_lost(outcomes, KILLS * CLIENTS // 2)
    assert len(set(counts)) == 1
    for halfway, last in zip(sizes[KILLS // 2 - 1], sizes[-1], strict=True):
        assert last - halfway <= MAX_GROWTH_MIB
