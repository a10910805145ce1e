"""Imports torch_npu once, and forks for each test, which so gets a device that is untouched."""

import functools
import multiprocessing
import sys
import traceback
from multiprocessing.connection import Connection


def in_forks(functions, seconds):
    """Runs the functions at the same time. Returns the tracebacks of those that failed."""
    context = multiprocessing.get_context("fork")
    children = []
    for function in functions:
        reader, writer = context.Pipe(duplex=False)
        children.append((context.Process(target=_report, args=(function, writer)), reader))
        children[-1][0].start()
        writer.close()
    failures = []
    for child, reader in children:
        try:
            failures.append(reader.recv() if reader.poll(seconds) else "The process timed out.")
        except EOFError:
            failures.append("The process died.")
        child.kill()
        child.join()
    return "".join(failures)


def _report(function, writer):
    try:
        function()
    except BaseException:  # pytest's own outcomes are not Exceptions
        writer.send(traceback.format_exc())
    else:
        writer.send("")


def main():
    import torch
    import torch_npu  # noqa: F401

    torch.ones(1)  # the first operator imports much, which each fork would otherwise repeat
    pipe = Connection(int(sys.argv[1]))
    while True:
        test, parameters, seconds = pipe.recv()
        torch.default_generator.manual_seed(0)
        pipe.send(in_forks([functools.partial(test, **parameters)], seconds))


if __name__ == "__main__":
    main()
