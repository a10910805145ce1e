"""Runs `vllm serve`'s parser and its checks of the config on many command lines, in one process.

Usage: python -m tests.e2e.front_end REPORT CASES_AS_JSON
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock


def main(report_path, cases):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers())
    errors = {}
    for name, (words, settings) in json.loads(cases).items():
        with mock.patch.dict(os.environ, settings):
            flags = parser.parse_args(["serve", *words, "--skip-tokenizer-init"])
            flags.model = flags.model_tag
            try:
                AsyncEngineArgs.from_cli_args(flags).create_engine_config()
                errors[name] = None
            except Exception as error:
                errors[name] = str(error)
    Path(report_path).write_text(json.dumps(errors))


if __name__ == "__main__":
    main(*sys.argv[1:])
