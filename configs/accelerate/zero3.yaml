# DeepSpeed ZeRO-3: onsave launch --launcher-config configs/accelerate/zero3.yaml --config RECIPE
# `onsave launch` supplies the machines, the processes and their meeting place.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: bf16
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: false # no gather at each save: onsave joins the shards in the background
  offload_optimizer_device: none
  offload_param_device: none
