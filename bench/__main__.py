"""Benchmark gmm_xp against other libraries, print tables, and write the results as JSON."""

import argparse
import json
import os
import sys
import time
import warnings
from pathlib import Path

os.environ["SCIPY_ARRAY_API"] = "1"  # for scikit-learn's dispatch; must precede its import
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

from . import (
    ablation,
    adaptation,
    deconvolution,
    defaults,
    factor_analysis,
    inference,
    interfaces,
    iterations,
    jax_fits,
    labeled_data,
    launches,
    many_components,
    mixture_calls,
    optimizations,
    posterior,
    public_tables,
    scaling,
    student_t,
    tabular,
    timing,
    whole_fits,
)

# Each function's docstring is the title of its table.
SECTIONS = {
    "whole_fits": whole_fits.benchmark_whole_fits,
    "public_tables": public_tables.benchmark_held_out,
    "seeds": public_tables.benchmark_seed_agreement,
    "real": iterations.benchmark_real_data,
    "reference": iterations.benchmark_reference_shapes,
    "other_shapes": iterations.benchmark_other_shapes,
    "many_components": many_components.benchmark_many_components,
    "growth_in_k": many_components.benchmark_growth_in_k,
    "default_fits": many_components.benchmark_default_fits,
    "optima": defaults.benchmark_optima,
    "classes": labeled_data.benchmark_class_recovery,
    "large": defaults.benchmark_large_data,
    "cost": defaults.benchmark_small_data,
    "cost_on_tables": defaults.benchmark_full_tables,
    "methods": interfaces.benchmark_methods,
    "small": interfaces.benchmark_small_fits,
    "features": interfaces.benchmark_features,
    "mclust": interfaces.benchmark_mclust,
    "resampling": inference.benchmark_resampling,
    "coverage": inference.benchmark_coverage,
    "size": inference.benchmark_test_size,
    "factor_iteration": factor_analysis.benchmark_iterations,
    "factor_fits": factor_analysis.benchmark_default_fits,
    "factor_memory": factor_analysis.benchmark_memory,
    "adaptation": adaptation.benchmark_adaptation,
    "deconvolution": deconvolution.benchmark_iterations,
    "deconvolved_fits": deconvolution.benchmark_default_fits,
    "mixture_calls": mixture_calls.benchmark_mixture_calls,
    "training_steps": mixture_calls.benchmark_training_steps,
    "imputers": posterior.benchmark_imputers,
    "denoising": posterior.benchmark_denoising,
    "student_t_iteration": student_t.benchmark_iterations,
    "student_t_fits": student_t.benchmark_default_fits,
    "tabular_held_out": tabular.benchmark_held_out,
    "tabular_latent_classes": tabular.benchmark_latent_classes,
    "tabular_fits": tabular.benchmark_mixed_fits,
    "growth": scaling.benchmark_row_scaling,
    "cluster": scaling.benchmark_dask_cluster,
    "jax": jax_fits.benchmark_first_fits,
    "launches": launches.benchmark_launches,
    "optimizations": optimizations.benchmark_optimizations,
    "truncated_launches": many_components.benchmark_truncated_launches,
    "ablation": ablation.benchmark_ablations,
}
GPU_SECTIONS = ("reference", "real", "other_shapes", "methods", "small", "features")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}")
    parser.add_argument("--libraries", nargs="+", choices=list(timing.DEVICES))
    dtypes = ["float64", "float32"]
    parser.add_argument("--dtypes", nargs="+", default=dtypes, choices=dtypes)
    parser.add_argument(
        "--no-peers", dest="peers", action="store_false", help="compare only with scikit-learn"
    )
    parser.add_argument("--seed", type=int, default=0, help="for the random shapes")
    parser.add_argument("--seconds", type=float, default="inf", help="timeout for the whole run")
    parser.add_argument("--output", type=Path, default=Path("bench/results/results.json"))
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(unknown)}")
    return options


def main():
    options = parse_arguments()
    timing.Clock.deadline = time.monotonic() + options.seconds
    libraries = options.libraries
    if libraries is None:
        candidates = timing.CPU_LIBRARIES + (timing.GPU_LIBRARIES if timing.has_gpu() else ())
        libraries = [name for name in candidates if timing.is_installed(name.removesuffix("-cuda"))]
    warnings.simplefilter("ignore")
    results = {"machine": timing.get_machine_info()}
    print(json.dumps(results["machine"], indent=1))
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for device_type, group, sections in (
        ("cpu", timing.CPU_LIBRARIES, SECTIONS),
        ("gpu", timing.GPU_LIBRARIES, GPU_SECTIONS),
    ):
        options.libraries = [name for name in libraries if name in group]
        for name in options.sections or sections if options.libraries else ():
            rows = results.setdefault(device_type, {})[name] = []
            try:
                for row in SECTIONS[name](options):
                    rows.append(row)
                    print(json.dumps(row), file=sys.stderr)
                    options.output.write_text(json.dumps(results, indent=1))
            except timing.BenchmarkTimeoutError:
                print(f"\nTimeout (--seconds={options.seconds:g}) in section {name}.")
                return
            finally:
                title = f"{name} ({device_type}): {SECTIONS[name].__doc__}"
                print(f"\n## {title}\n\n{timing.format_table(rows)}", flush=True)


if __name__ == "__main__":
    main()
