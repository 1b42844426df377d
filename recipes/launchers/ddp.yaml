# The GPUs of one machine, each with a whole model. Change the count with --num_processes.
compute_environment: LOCAL_MACHINE
mixed_precision: "no"  # the config's dtype decides
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
