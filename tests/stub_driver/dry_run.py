"""Run under the stub driver: vLLM's engine starts and serves on a meta card, as the first rank.

Usage: python -m tests.stub_driver.dry_run REPORT REQUEST_AS_JSON
"""

import json
import sys
from pathlib import Path

from tests.stub_driver.compiler import compiling_for_meta
from tests.stub_driver.libraries import libraries
from tests.stub_driver.machines import Machine
from tests.stub_driver.meta_card import meta_card
from tests.stub_driver.nixl_library import nixl_library
from tests.stub_driver.other_ranks import other_ranks
from tests.stub_driver.planted import planting
from tests.stub_driver.triton_launches import triton_launches


def boot(machine, arguments, planted):
    sys.modules["humming"] = None  # it calls the driver when it is imported
    with (
        meta_card(machine) as ledger,
        triton_launches(ledger, machine) as shared_bytes,
        nixl_library(ledger) as registered,
        compiling_for_meta(),
        libraries(ledger),
        other_ranks(ledger, machine),
        planting(planted),
    ):
        from tests.stub_driver.dry_engine import serve

        report = serve(ledger, arguments)
    return report | {
        "shared_bytes": shared_bytes,
        "operators": sorted(ledger.operators),
        "kernels": sorted(ledger.kernels),
        "replays": ledger.replays,
        "faults": sorted(ledger.faults),
        "nixl_bytes": sum(map(len, registered)),
    }


def main(report_path, request):
    request = json.loads(request)
    report = boot(Machine(**request["machine"]), request["arguments"], request["planted"])
    Path(report_path).write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
