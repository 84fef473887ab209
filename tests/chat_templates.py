"""Chat templates in the styles of open models. Each marks what the model writes, for transformers' own masks."""

# Reasoning is kept only after the last question, and the model opens it itself.
QWEN = """
{%- set last = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}{{ '<|im_start|>tools\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}
  {%- if m.role == 'assistant' %}{% generation %}
    {%- if loop.index0 > last.question and (loop.last or m.reasoning_content) %}
      {{- '<think>\\n' + (m.reasoning_content or '') + '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- m.content.split('</think>')[-1] if loop.index0 < last.question else m.content }}
    {%- for c in m.tool_calls or [] %}{{ '<tool_call>' + c.function | tojson + '</tool_call>' }}{% endfor %}
    {{- '<|im_end|>\\n' }}{% endgeneration %}
  {%- else %}{{ m.content + '<|im_end|>\\n' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

# Texts are trimmed, a turn is a tool call if it has that key at all, and a call ends with a token of its own.
LLAMA = """{{ bos_token }}{% if tools %}{{ tools | tojson(indent=2) }}{% endif %}
{%- for m in messages %}{{ '<|head|>' + m.role + '<|body|>\\n\\n' }}
  {%- if 'tool_calls' in m %}
    {%- if m.tool_calls | length != 1 %}{{ raise_exception('One call at a time!') }}{% endif %}
    {%- generation %}{{ m.tool_calls[0].function | tojson + '<|eom|>' }}{% endgeneration %}
  {%- elif m.role == 'assistant' %}{% generation %}{{ m.content | trim + '<|eot|>' }}{% endgeneration %}
  {%- else %}{{ m.content | trim + '<|eot|>' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|head|>assistant<|body|>\\n\\n' }}{% endif %}"""

# A call needs null content and its arguments as a text. The prompt opens reasoning, which no stored turn has.
DEEPSEEK = """{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}{{ '<Assistant>' }}{% generation %}
    {%- if m.content is none %}
      {%- for c in m.tool_calls %}{{ '<tool_begin>' + c.function.name + ':' + c.function.arguments }}{% endfor %}
    {%- else %}{{ m.content }}{% endif %}{{ eos_token }}{% endgeneration %}
  {%- else %}{{ '<' + m.role + '>' + m.content }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<Assistant><think>\\n' }}{% endif %}"""

# There is no generation prompt. Tools go with the last question, and the system prompt only with an open one.
MISTRAL = """{{ bos_token }}{% set questions = messages | selectattr('role', 'equalto', 'user') | list %}
{%- for m in messages %}
  {%- if m.role == 'user' %}
    {%- if tools and m == questions[-1] %}{{ '[TOOLS]' + tools | tojson }}{% endif %}
    {{- '[INST] ' + (messages[0].content + '\\n' if loop.last and messages[0].role == 'system' else '') }}
    {{- m.content + '[/INST]' }}
  {%- elif m.role == 'tool' %}{{ '[RESULT]' + m.content + '[/RESULT]' }}
  {%- elif m.role == 'assistant' %}{% generation %}
    {{- ('[CALLS]' + m.tool_calls | tojson if m.tool_calls else ' ' + m.content | trim) + eos_token }}
  {%- endgeneration %}{% endif %}
{%- endfor %}"""
