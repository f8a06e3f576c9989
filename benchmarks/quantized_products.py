"""Times the quantized products over many tilings, beside PyTorch's, on Llama-3.1-8B's four shapes.
Needs a GPU.

    python benchmarks/quantized_products.py [--compile PART PARTS]

Each figure is the microseconds of one product in a CUDA graph, over weights that together overflow
the cache. A tiling's line gives them for each number of programs. With --compile, a share of the
kernels is only compiled, so that several processes can fill Triton's cache beforehand.
"""

import argparse
from dataclasses import replace

import torch

from manylora.kernels.cuda.quantized import fp8, packed
from manylora.kernels.cuda.tiling import Tiling
from manylora.kernels.cuda.workspace import read_device_info
from manylora.kernels.formats import Dense
from manylora.kernels.formats.rounding import to_bitsandbytes, to_fp8, to_groups
from manylora.kernels.interface import launch

SHAPES = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
LAYERS, COPIES, PROGRAMS = 32, 12, (0.5, 1, 2, 3, 4, 8)
# For each number of tokens: rows, columns, warps and stages.
PACKED = {
    1: [(8, 64, 2, 4), (8, 32, 1, 4), (8, 128, 4, 4), (16, 64, 2, 4), (16, 128, 4, 5)],
    64: [(64, 128, 4, 3), (64, 128, 4, 4), (32, 128, 4, 3)],
    256: [(128, 64, 4, 3), (64, 128, 4, 3), (256, 128, 8, 3)],
}
FP8 = {
    1: [(16, 64, 4, 8), (16, 64, 4, 6), (16, 128, 4, 4)],
    64: [(64, 64, 4, 6), (64, 64, 4, 8), (32, 64, 4, 8)],
}
BLOCKS = {4096: [(128, 128, 8, 3), (128, 128, 8, 5), (128, 64, 4, 4)]}
FORMATS = {"fp8": FP8, "fp8 blocks": BLOCKS, "int4": PACKED, "nf4": PACKED, "nvfp4": PACKED}
TRIALS = [
    (name, tokens, Tiling(*tiles, programs=1, fewest_inputs=512))
    for name, table in FORMATS.items()
    for tokens, tilings in table.items()
    for tiles in tilings
]


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def quantized(name, matrix):
    card = read_device_info(matrix.device)
    if name == "fp8":
        return fp8.pack(to_fp8(matrix), matrix.dtype, card)
    if name == "fp8 blocks":
        return fp8.pack(
            replace(to_groups(matrix, "e4m3", 128), rounds_inputs=True), matrix.dtype, card
        )
    if name == "nvfp4":
        return packed.pack(to_groups(matrix, "e2m1", 16), matrix.dtype, card)
    return packed.pack(
        to_bitsandbytes(matrix) if name == "nf4" else to_groups(matrix, name, 128),
        matrix.dtype,
        card,
    )


def copies(name, shape):
    if name == "bf16":
        return [Dense(random(*shape)) for _ in range(COPIES)]
    weight, tensor = quantized(name, random(*shape)), "codes" if "fp8" in name else "words"
    return [
        replace(weight, scales=weight.scales.clone(), **{tensor: getattr(weight, tensor).clone()})
        for _ in range(COPIES)
    ]


def product(weight, tokens):
    """Without adding up its terms or, for FP8, rounding its input: the kernels around it do that on
    the way.
    """
    x = random(tokens, weight.shape[1])
    if isinstance(weight, fp8.Fp8):
        x = fp8.Fp8Activations(x.to(torch.float8_e4m3fn), torch.ones(tokens, 1, device="cuda"))
        if not weight.uses_own_kernel(tokens):
            return lambda weight: weight.multiply(x, None)
    elif isinstance(weight, Dense) or not weight.plan(x, None):
        return lambda weight: weight.matmul(x)
    return lambda weight: weight.plan(x, None).product(launch)


def microseconds(call, weights):
    call(weights[0])
    graph, (start, end) = (
        torch.cuda.CUDAGraph(),
        (torch.cuda.Event(enable_timing=True) for _ in range(2)),
    )
    graph.capture_begin()
    for weight in weights:
        call(weight)
    graph.capture_end()
    graph.replay()
    start.record()
    graph.replay()
    graph.replay()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / (2 * len(weights))


def report(label, times):
    cells = " | ".join(" ".join(f"{time:5.1f}" for time in own) for own in times)
    print(f"{label:38}{LAYERS * sum(map(min, times)) / 1000:7.2f} ms  {cells}", flush=True)


def torch_product(weight, tokens, rowwise):
    x, one = random(tokens, weight.shape[1]).to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    rows = torch.ones(tokens, 1, device="cuda")
    return lambda w: torch._scaled_mm(
        x, w.codes.T, *((rows, w.scales) if rowwise else (one, one)), out_dtype=w.dtype
    )


def main():
    weights = {
        name: [copies(name, shape) for shape in SHAPES.values()] for name in ("bf16", *FORMATS)
    }
    print(torch.cuda.get_device_name(), "; all layers at their best, then", " | ".join(SHAPES))
    for tokens in 1, 16, 64, 128, 256, 512, 4096:
        some = slice(2 if tokens > 512 else COPIES)
        for name, sets in weights.items():
            report(
                f"{name} {tokens}",
                [[microseconds(product(own[0], tokens), own[some])] for own in sets],
            )
        for rowwise in False, True:
            times = [
                [microseconds(torch_product(own[0], tokens, rowwise), own[some])]
                for own in weights["fp8"]
            ]
            report(f"_scaled_mm {'rowwise' if rowwise else 'one scale'} {tokens}", times)
    for name, tokens, tiles in TRIALS:
        times = []
        for own in weights[name]:
            call, tilings = (
                product(own[0], tokens),
                [
                    [tiles._replace(programs=count)]
                    for count in PROGRAMS[: 1 if tokens > 512 else None]
                ],
            )
            times.append(
                [
                    microseconds(call, [replace(w, tilings=tiling) for w in own])
                    for tiling in tilings
                ]
            )
        report(f"{name} {tokens} {tiles[:4]}", times)


def compile_part(part, parts):
    for name, tokens, tiles in TRIALS[part::parts]:
        weight = replace(quantized(name, random(512, 1024)), tilings=[tiles])
        product(weight, tokens)(weight)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--compile", type=int, nargs=2, metavar=("PART", "PARTS"))
    share = parser.parse_args().compile
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        compile_part(*share) if share else main()
