# One GPU. `align-mol run` does the same.
compute_environment: LOCAL_MACHINE
mixed_precision: "no"  # the config's dtype decides
distributed_type: "NO"
num_machines: 1
num_processes: 1
