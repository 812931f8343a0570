# Two nodes of 8 GPUs under ZeRO-2, with `output_dir` on a shared disk. On each node, add
# `--machine_rank N --main_process_ip ADDRESS_OF_NODE_0` to `accelerate launch`.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  zero3_init_flag: false
mixed_precision: bf16
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
