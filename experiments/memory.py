"""python -m experiments.memory: memory per device, by XLA's analysis of the update on virtual CPU devices."""

import jax
from jax.sharding import AxisType

import unitjax
from experiments.abstract import update_and_arguments
from unitjax.backend.sharding import AXIS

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
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 32)
    print(
        "| Config | Devices | `max_tokens` | `update_freq` | `fully_sharded` | State, GB | Working, GB |\n"
        + "|---" * 7
        + "|"
    )
    for name, devices, blocks, sharded in LAYOUTS:
        frames, passes = devices * blocks * 6144, 96 // (devices * blocks)
        config = unitjax.load_config(
            name, {"data.max_tokens": frames, "train.update_freq": passes, "train.fully_sharded": sharded}
        )
        mesh = jax.make_mesh((devices,), (AXIS,), (AxisType.Auto,), devices=jax.devices()[:devices])
        update, arguments = update_and_arguments(config, mesh, "cpu")
        memory = update.lower(*arguments).compile().memory_analysis()
        sizes = f"{memory.argument_size_in_bytes / 1e9:.2f} | {memory.temp_size_in_bytes / 1e9:.1f}"
        print(f"| `{name}` | {devices} | {frames} | {passes} | {sharded} | {sizes} |", flush=True)
