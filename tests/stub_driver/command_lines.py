"""Run under the stub driver: `vllm serve`'s parser, the config's checks and the MLA selector.

Usage: python -m tests.stub_driver.command_lines REPORT CASES_AS_JSON
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

from tests.stub_driver.probe import GpuTensorsOnCpu, describe_the_card_to_torch


def judge(arguments):
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.attention import selector
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from hwplugin.common.attn.selection import backend_for

    parser, command = FlexibleArgumentParser(), ServeSubcommand()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    probe = ("--worker-extension-cls", "tests.e2e.probe.Probe")
    flags = parser.parse_args(["serve", *map(str, arguments), *probe])
    flags.model = flags.model_tag
    command.validate(flags)
    config = AsyncEngineArgs.from_cli_args(flags).create_engine_config()
    wrapper = WorkerWrapperBase(rpc_rank=0)
    ranks = {"local_rank": 0, "rank": 0, "distributed_init_method": ""}
    wrapper.init_worker([{"vllm_config": config, **ranks}])
    verdict = {
        "worker": type(wrapper.worker).__name__,
        "graphs": config.compilation_config.cudagraph_mode.name,
    }
    if config.model_config.use_mla:
        selector._cached_get_attn_backend.cache_clear()
        with set_current_vllm_config(config):
            is_sparse = hasattr(config.model_config.hf_text_config, "index_topk")
            verdict["attention"] = backend_for(config, is_sparse).get_name()
    return verdict


def main(report_path, cases):
    describe_the_card_to_torch()
    report = {}
    with GpuTensorsOnCpu():
        from vllm.platforms import current_platform

        with (
            mock.patch.object(type(current_platform), "device_count", return_value=8),
            # vLLM would inspect the model's class in a further process, which has no card.
            mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda job: job()),
        ):
            for name, (arguments, settings) in json.loads(cases).items():
                with mock.patch.dict(os.environ, settings):
                    try:
                        report[name] = judge(arguments)
                    except Exception as error:
                        report[name] = {"error": f"{type(error).__name__}: {error}"}
    Path(report_path).write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
