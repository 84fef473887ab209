# The benchmarks of the paper, as a group of lm-evaluation-harness: `attnres eval RUN --tasks paper --allow-code`.
# The harness has no CMath. Which variant of each task, and how many shots, is assumed.
group: paper
task:
  - {group: mmlu, num_fewshot: 5}
  - mmlu_pro # 5 shots with reasoning, and up to 2,048 new tokens
  - {task: gpqa_diamond_n_shot, num_fewshot: 5} # its data set is gated
  - bbh # 3 shots with reasoning
  - {task: arc_challenge, num_fewshot: 25}
  - {task: hellaswag, num_fewshot: 10}
  - {task: triviaqa, num_fewshot: 5}
  - gsm8k # 5 shots
  - group: mgsm # the harness's tags for it take in other variants
    num_fewshot: 8
    task: [
      mgsm_native_cot_bn, mgsm_native_cot_de, mgsm_native_cot_en, mgsm_native_cot_es, mgsm_native_cot_fr,
      mgsm_native_cot_ja, mgsm_native_cot_ru, mgsm_native_cot_sw, mgsm_native_cot_te, mgsm_native_cot_th,
      mgsm_native_cot_zh,
    ]
  - {group: hendrycks_math, num_fewshot: 4} # without reasoning: minerva_math needs an ANTLR that Hydra refuses
  - humaneval # executes generated code
  - mbpp # 3 shots; executes generated code
  - {group: cmmlu, num_fewshot: 5}
  - {group: ceval-valid, num_fewshot: 5}
