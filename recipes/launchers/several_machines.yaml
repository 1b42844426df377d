# Two machines of 8 GPUs, which must see the same output_dir. Launch on each with its own --machine_rank, and with
# --main_process_ip set to the address of the first.
compute_environment: LOCAL_MACHINE
mixed_precision: "no"  # the config's dtype decides
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
