# FSDP2 with sharded checkpoints: onsave launch --launcher-config configs/accelerate/fsdp2.yaml --config RECIPE
# `onsave launch` supplies the machines, the processes and their meeting place.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: true
  fsdp_state_dict_type: SHARDED_STATE_DICT # each rank saves its own part, and onsave joins them in the background
