"""The command line and the loop of a sweep that only lists its failures."""

import argparse

from .libraries import Library


def run_sweep(program, description, default_case_count, draw_case, check_seed, known_failures=()):
    """Call `check_seed(seed, lib)` for each requested seed, and return the exit status."""
    parser = argparse.ArgumentParser(prog=program, description=description)
    parser.add_argument("--cases", type=int, default=default_case_count)
    parser.add_argument("--first", type=int, default=0, help="the first case's seed")
    parser.add_argument("--backends", default="numpy", help="assigned to cases round-robin")
    options, failure_count = parser.parse_args(), 0
    libraries = [Library(name) for name in options.backends.split(",")]
    seeds = sorted(set(range(options.first, options.first + options.cases)) - set(known_failures))
    for seed in seeds:
        lib = libraries[seed % len(libraries)]
        try:
            with lib.active():
                check_seed(seed, lib)
        except Exception as error:
            print(f"{draw_case(seed)} on {lib.name}\n    {error!r:.200}", flush=True)
            failure_count += 1
    print(f"\n{failure_count} of {len(seeds)} cases failed")
    return int(failure_count > 0)
