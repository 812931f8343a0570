# The paper's OpenThoughts-114K.
# To use `vllm serve` for the short teacher, add --short_server_url http://127.0.0.1:8000/v1.
dataset_name: open-thoughts/OpenThoughts-114k
dataset_config: default
short_model: Qwen/Qwen2.5-Math-1.5B-Instruct
# This teacher's own system prompt asks for a box.
prompt_template: "{problem}"
exclude_benchmarks: [aime_2024, minerva_algebra, math_500, gsm8k]
output_file: runs/pairs/openthoughts_114k.jsonl
