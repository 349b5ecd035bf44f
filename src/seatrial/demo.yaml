# The demo: a 135M model learns to find the function that raises an error, in real Python source, on two CPU cores.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: builtin:python-errors/train
  eval: builtin:python-errors/eval

agent:
  name: shell
  kwargs:
    system_prompt: Find the function that raises the error. Search with git grep, then submit the file and function.
    examples:
      - role: user
        content: "Bug: ValueError: port out of range: 99999"
      - role: assistant
        content: git grep -piF "port out of range"
      - role: user
        content: |-
          net/addr.py=def _parse_port(text):
          net/addr.py:    raise ValueError(f"port out of range: {port}")
      - role: assistant
        content: submit net/addr.py _parse_port
    allow: "(git grep|submit) "
    finish: "submit "
    max_output_lines: 4
    max_line_chars: 72
    cut_note: ""

sandbox:
  type: local
  command_timeout_seconds: 10

rollout:
  tasks_per_step: 4
  group_size: 8
  curriculum: false # So that the graph of the training reward shows the learning.
  min_signal_groups: 1 # At first few rollouts are rewarded, and a step with none would teach nothing.
  max_turns: 2
  max_tokens: 28
  max_context: 512
  stop: "\n"
  temperature: 0.6

trainer:
  sampler: builtin
  max_training_steps: 16
  learning_rate: 2e-5
  micro_batch_tokens: 1024
  freeze: [embed_tokens, lm_head]
  eval_interval: 0
  eval_max_tasks: 96
  checkpoint_interval: 8
  keep_checkpoints: 1
