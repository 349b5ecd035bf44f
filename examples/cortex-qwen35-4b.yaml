# The settings and data of Arctic Platform's Harbor recipe for code localization, on Cortex and Snowflake sandboxes.
# docs/arctic.md says what differs. To train on TRAIN_HARBOR_TASKS instead, run `seatrial run --from-env`.
#
#   export HARBOR_ENV_KWARGS='{"base_image": "sandbox-base", "connection": "training", "role": "MY_ROLE"}'
#   export ARCTIC_CORTEX_JOB_COMMENT="your name, localization"
#   seatrial run examples/cortex-qwen35-4b.yaml trainer.max_training_steps=25
model:
  name: Qwen/Qwen3.5-4B
  chat_template_kwargs: {enable_thinking: false}

data:
  train:
    path: OpenHands/SWE-smith-py-code-search
    revision: b1e6864f
    shuffle: arctic
    shuffle_seed: 42
    rows: ":800"
  eval:
    path: OpenHands/SWE-smith-py-code-search
    revision: b1e6864f
    shuffle: arctic
    shuffle_seed: 42
    rows: "-100:-68" # The first 32 of the last 100.

run:
  seed: 42

agent:
  name: openhands # On these tasks its tools are terminal and localization_finish.
  summarize: false
  kwargs:
    single_final_call: true
    system_prompt: >-
      You find the code that an issue is about. Search with the terminal, and change nothing. You have 10 turns, and
      must call localization_finish in the last at the latest, as the only tool call of its turn.

sandbox:
  cpus: 2
  memory_mb: 4096
  command_timeout_seconds: 180

rollout:
  tasks_per_step: 8
  group_size: 8
  curriculum: false # The recipe has none. Without one, the training reward can be compared with the recipe's.
  concurrency: 64
  max_turns: 10
  max_tokens: 8192
  max_context: 32768
  temperature: 1.0
  on_limit: mask_max_turns

trainer:
  backend: cortex
  cortex:
    training_gpus: 4
    sampling_gpus: 4
    startup_timeout_seconds: 3600
  max_training_steps: 100 # One pass over the 800 tasks.
  learning_rate: 1e-6
  betas: [0.9, 0.999]
  weight_decay: 0.01
  max_grad_norm: 1.0
  loss:
    algorithm: gspo
    clip_low: 0.0003
    clip_high: 0.0004
    scale_advantages: false
    average: sequence
    kl_coefficient: 0
  checkpoint_interval: 10
  eval_before_train: false
  eval_interval: 0
  eval_max_tasks: 32
  eval_temperature: 0.6
