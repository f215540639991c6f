"""python -m experiments.memory: the memory of an update on each device, as XLA's compiler plans it for H100s."""

import unitjax
from experiments.abstract import update_and_arguments
from experiments.compiling import BACKENDS, pretending, use_gpu_compiler
from unitjax.backend.sharding import device_mesh

# Config, devices, blocks for each device in a pass, fully sharded.
LAYOUTS = [
    ("dgslm_base", 1, 3, False),
    ("dgslm_base", 8, 3, False),
    ("dgslm_base", 32, 1, False),
    ("dgslm_big", 1, 3, False),
    ("dgslm_big", 8, 3, True),
    ("dgslm_big", 32, 1, True),
]

if __name__ == "__main__":
    use_gpu_compiler()
    print("| Config | Devices | `max_tokens` | `update_freq` | `fully_sharded` | State, GB | Working, GB |")
    print("|---" * 7 + "|")
    for name, devices, blocks, sharded in LAYOUTS:
        frames, passes = devices * blocks * 6144, 96 // (devices * blocks)
        changes = {"data.max_tokens": frames, "train.update_freq": passes, "train.fully_sharded": sharded}
        with pretending("H100", devices) as programs:
            update, arguments = update_and_arguments(
                unitjax.load_config(name, changes), device_mesh(), BACKENDS["H100"]
            )
            update(*arguments)
        memory = programs[0].memory
        sizes = f"{memory.argument_size_in_bytes / 1e9:.2f} | {memory.temp_size_in_bytes / 1e9:.1f}"
        print(f"| `{name}` | {devices} | {frames} | {passes} | {sharded} | {sizes} |", flush=True)
