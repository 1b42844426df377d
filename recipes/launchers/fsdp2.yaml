# The GPUs of one machine, with the model spread over them. align_mol shards it block by block, and reads no fsdp_ option.
compute_environment: LOCAL_MACHINE
mixed_precision: "no"  # the config's dtype decides
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
num_machines: 1
num_processes: 8
