# One node, with a whole copy of the model on each GPU. Enough for 1.5B parameters on 80 GB.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 4
main_process_ip: 127.0.0.1
