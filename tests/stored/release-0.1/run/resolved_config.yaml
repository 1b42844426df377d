model: model
objectives:
  a:
    labels: a.jsonl
    test_labels: null
    column: null
    max_labels: null
    finetune: null
    reward_model: null
    label: null
    sees: null
    function: null
    minimize: false
    veto: null
    hint: null
    prompts: null
  b:
    labels: b.jsonl
    test_labels: null
    column: null
    max_labels: null
    finetune: null
    reward_model: null
    label: null
    sees: null
    function: null
    minimize: false
    veto: null
    hint: null
    prompts: null
prompts: pool.jsonl
output_dir: run
max_prompts: null
max_prompt_tokens: 2048
tradeoffs: 3
seed: 0
dtype: float32
batch_tokens: null
sampling:
  candidates: 4
  max_new_tokens: 10
  temperature: 0.8
  top_p: 1.0
training:
  method: auto
  divergence: kl
  scalarization: linear
  beta: 0.1
  max_kl: null
  learning_rate: 0.02
  passes: 1.0
  keep: 0.5
  prompts_per_step: 4
  rank: 2
  top_layers: 0.5
  held_out: 0.1
  report_to: []
evaluation:
  prompt_sets:
    test: (in memory)
  max_prompts: null
  samples: 1
