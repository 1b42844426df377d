model: model
objectives:
  a:
    labels: a.jsonl
    column: null
    columns: null
    max_labels: 50
    backbone: null
    finetune: null
    reward_model: null
    label: null
    sees: null
    function: null
    rubric: null
    minimize: false
    veto: null
    test_labels: null
    hint: null
    prompts: null
    judge: null
  b:
    labels: b.jsonl
    column: null
    columns: null
    max_labels: 50
    backbone: null
    finetune: null
    reward_model: null
    label: null
    sees: null
    function: null
    rubric: null
    minimize: false
    veto: null
    test_labels: null
    hint: null
    prompts: null
    judge: null
prompts: (in memory)
output_dir: run
max_prompts: null
max_prompt_tokens: 2048
tradeoffs: 3
seed: 0
dtype: float32
batch_tokens: null
sampling:
  candidates: 4
  max_new_tokens: 36
  temperature: 0.8
  top_p: 1.0
  server: null
training:
  method: auto
  data: pool
  divergence: kl
  scalarization: linear
  beta: 0.1
  max_kl: null
  learning_rate: 0.02
  passes: 1.0
  keep: null
  prompts_per_step: 4
  rank: 2
  top_layers: 0.5
  held_out: 0.1
  activation_checkpointing: false
  report_to: []
evaluation:
  prompt_sets:
    test: (in memory)
  max_prompts: null
  samples: 1
  adapters: {}
