# One node, with the weights sharded too. For models of 7B parameters and more.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  deepspeed_multinode_launcher: standard
  gradient_accumulation_steps: auto
  gradient_clipping: auto
  zero3_init_flag: true
mixed_precision: bf16
num_machines: 1
num_processes: 4
main_process_ip: 127.0.0.1
