# One node, with gradients and optimiser state sharded.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  zero3_init_flag: false
mixed_precision: bf16
num_machines: 1
num_processes: 4
main_process_ip: 127.0.0.1
