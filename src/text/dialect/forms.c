#include "text/dialect/forms.h"

#define DSML "｜DSML｜"
#define GEMMA_QUOTE "<|\"|>"

/* ---- Calls ---- */

const ps_edge ps_envelope_edges[] = {
    {PS_GAP_CALLS, "{", PS_GAP_ENVELOPE},
    {PS_GAP_ENVELOPE, ",", PS_GAP_ENVELOPE},
    {PS_GAP_ENVELOPE, "\"name\"", PS_GAP_BEFORE_NAME},
    {PS_GAP_BEFORE_NAME, ":", PS_GAP_BEFORE_NAME},
    {PS_GAP_BEFORE_NAME, "\"", PS_IN_NAME},
    {PS_IN_NAME | PS_IN_IGNORED, "\"", PS_GAP_ENVELOPE},
    {PS_GAP_ENVELOPE, "\"arguments\"", PS_GAP_BEFORE_JSON},
    {PS_GAP_ENVELOPE, "\"parameters\"", PS_GAP_BEFORE_JSON},
    {PS_GAP_BEFORE_JSON, ":", PS_GAP_BEFORE_JSON},
    {PS_GAP_BEFORE_JSON, "{", PS_IN_JSON},
    {PS_GAP_ENVELOPE, "\"id\"", PS_GAP_BEFORE_IGNORED},
    {PS_GAP_ENVELOPE, "\"type\"", PS_GAP_BEFORE_IGNORED},
    {PS_GAP_BEFORE_IGNORED, ":", PS_GAP_BEFORE_IGNORED},
    {PS_GAP_BEFORE_IGNORED, "\"", PS_IN_IGNORED},
    {PS_GAP_ENVELOPE, "}", PS_GAP_AFTER_CALL},
    {0},
};

static const ps_edge hermes_edges[] = {
    {PS_PROSE | PS_GAP_AFTER_CALL, "<tool_call>", PS_GAP_CALLS},
    {PS_GAP_AFTER_CALL, "}", PS_GAP_AFTER_CALL},
    {PS_GAP_AFTER_CALL | PS_GAP_ENVELOPE, "</tool_call>", PS_AT_ANSWER},
    {0},
};

static const ps_edge llama_edges[] = {
    {PS_FRESH | PS_GAP_AFTER_CALL, "{", PS_GAP_ENVELOPE},
    {PS_GAP_AFTER_CALL, ";", PS_AT_ANSWER},
    {PS_PROSE, "<|python_tag|>", PS_GAP_CALLS},
    {PS_GAP_CALLS, "", PS_IN_NAME},
    {PS_IN_NAME, ".call(", PS_IN_KEY},
    {PS_IN_KEY, "=\"", PS_IN_STRING_VALUE},
    {PS_IN_STRING_VALUE, "\", ", PS_IN_KEY},
    {PS_IN_STRING_VALUE, "\")", PS_AT_ANSWER},
    {PS_IN_KEY, ")", PS_AT_ANSWER},
    {0},
};

static const ps_edge granite_edges[] = {
    {PS_PROSE, "<|tool_call|>", PS_GAP_CALLS},
    {PS_GAP_CALLS, "[", PS_GAP_CALLS},
    {PS_GAP_AFTER_CALL, ",", PS_GAP_CALLS},
    {PS_GAP_AFTER_CALL, "]", PS_AT_ANSWER},
    {0},
};

static const ps_edge mistral_list_edges[] = {
    {PS_PROSE, "[TOOL_CALLS]", PS_GAP_CALLS},
    {PS_GAP_CALLS, "[", PS_GAP_CALLS},
    {PS_GAP_AFTER_CALL, ",", PS_GAP_CALLS},
    {PS_GAP_AFTER_CALL, "]", PS_AT_ANSWER},
    {0},
};

static const ps_edge mistral_edges[] = {
    {PS_PROSE, "[TOOL_CALLS]", PS_IN_NAME},
    {PS_IN_NAME, "[CALL_ID]", PS_IN_IGNORED},
    {PS_IN_NAME | PS_IN_IGNORED, "[ARGS]", PS_GAP_BEFORE_JSON},
    {PS_GAP_BEFORE_JSON, "{", PS_IN_JSON},
    {0},
};

static const ps_edge xml_edges[] = {
    {PS_PROSE | PS_GAP_AFTER_CALL, "<tool_call>", PS_GAP_CALLS},
    {PS_PROSE | PS_GAP_CALLS | PS_GAP_AFTER_CALL, "<function=", PS_IN_NAME},
    {PS_IN_NAME, ">", PS_GAP_PAIRS},
    {PS_GAP_PAIRS, "<parameter=", PS_IN_KEY},
    {PS_IN_KEY, ">", PS_IN_VALUE},
    {PS_IN_VALUE, "\n</parameter>", PS_GAP_PAIRS},
    {PS_IN_VALUE, "</parameter>", PS_GAP_PAIRS},
    {PS_GAP_PAIRS, "</function>", PS_GAP_AFTER_CALL},
    {PS_GAP_PAIRS | PS_GAP_AFTER_CALL, "</tool_call>", PS_AT_ANSWER},
    {0},
};

static const ps_edge glm_edges[] = {
    {PS_PROSE, "<tool_call>", PS_IN_NAME},
    {PS_IN_NAME, "\n", PS_GAP_AFTER_NAME},
    {PS_IN_NAME | PS_GAP_AFTER_NAME | PS_GAP_PAIRS, "<arg_key>", PS_IN_KEY},
    {PS_IN_KEY, "</arg_key>", PS_GAP_AFTER_KEY},
    {PS_GAP_AFTER_KEY, "<arg_value>", PS_IN_VALUE},
    {PS_IN_VALUE, "</arg_value>", PS_GAP_PAIRS},
    {PS_IN_NAME | PS_GAP_AFTER_NAME | PS_GAP_PAIRS, "</tool_call>", PS_AT_ANSWER},
    {0},
};

static const ps_edge deepseek_edges[] = {
    {PS_PROSE, "<｜tool▁calls▁begin｜>", PS_GAP_CALLS},
    {PS_GAP_CALLS | PS_GAP_AFTER_CALL, "<｜tool▁call▁begin｜>", PS_IN_NAME},
    {PS_IN_NAME, "<｜tool▁sep｜>", PS_GAP_BEFORE_JSON},
    {PS_GAP_BEFORE_JSON, "{", PS_IN_JSON},
    {PS_GAP_AFTER_CALL, "<｜tool▁call▁end｜>", PS_GAP_AFTER_CALL},
    {PS_GAP_AFTER_CALL, "<｜tool▁calls▁end｜>", PS_AT_ANSWER},
    {0},
};

static const ps_edge dsml_edges[] = {
    {PS_PROSE, "<" DSML "function_calls>", PS_GAP_CALLS},
    {PS_GAP_CALLS | PS_GAP_AFTER_CALL, "<" DSML "invoke name=\"", PS_IN_NAME},
    {PS_IN_NAME, "\">", PS_GAP_PAIRS},
    {PS_GAP_PAIRS, "<" DSML "parameter name=\"", PS_IN_KEY},
    {PS_IN_KEY, "\" string=\"true\">", PS_IN_STRING_VALUE},
    {PS_IN_KEY, "\" string=\"false\">", PS_IN_JSON_VALUE},
    {PS_IN_KEY, "\">", PS_IN_VALUE},
    {PS_VALUES, "</" DSML "parameter>", PS_GAP_PAIRS},
    {PS_GAP_PAIRS, "</" DSML "invoke>", PS_GAP_AFTER_CALL},
    {PS_GAP_AFTER_CALL, "</" DSML "function_calls>", PS_AT_ANSWER},
    {0},
};

/* A message's header gives the name, and leads to PS_GAP_BEFORE_JSON. */
static const ps_edge harmony_edges[] = {
    {PS_GAP_BEFORE_JSON, "{", PS_IN_JSON},
    {PS_GAP_BEFORE_JSON | PS_GAP_AFTER_CALL, "<|call|>", PS_GAP_HEADER},
    {PS_GAP_BEFORE_JSON | PS_GAP_AFTER_CALL, "<|end|>", PS_GAP_HEADER},
    {0},
};

static const ps_edge gemma_edges[] = {
    {PS_PROSE | PS_GAP_AFTER_CALL, "<|tool_call>", PS_GAP_CALLS},
    {PS_GAP_CALLS, "call:", PS_IN_NAME},
    {PS_IN_NAME, "{", PS_IN_JSON},
    {PS_IN_JSON, GEMMA_QUOTE, PS_IN_QUOTES},
    {PS_IN_QUOTES, GEMMA_QUOTE, PS_IN_JSON},
    {PS_GAP_AFTER_CALL, "<tool_call|>", PS_AT_ANSWER},
    {0},
};

static const ps_pair_form xml_pairs = {
    .open = "<parameter=",
    .string_open = ">\n",
    .string_close = "\n</parameter>\n",
    .value_open = ">\n",
    .value_close = "\n</parameter>\n",
    .string_stop = "</parameter>",
    .is_typed_by_schema = true,
    .has_newlines = true,
};

static const ps_pair_form glm_pairs = {
    .open = "<arg_key>",
    .string_open = "</arg_key>\n<arg_value>",
    .string_close = "</arg_value>\n",
    .value_open = "</arg_key>\n<arg_value>",
    .value_close = "</arg_value>\n",
    .string_stop = "</arg_value>",
    .is_typed_by_schema = true,
};

static const ps_pair_form compact_glm_pairs = {
    .open = "<arg_key>",
    .string_open = "</arg_key><arg_value>",
    .string_close = "</arg_value>",
    .value_open = "</arg_key><arg_value>",
    .value_close = "</arg_value>",
    .string_stop = "</arg_value>",
    .is_typed_by_schema = true,
};

static const ps_pair_form dsml_pairs = {
    .open = "<" DSML "parameter name=\"",
    .string_open = "\" string=\"true\">",
    .string_close = "</" DSML "parameter>\n",
    .value_open = "\" string=\"false\">",
    .value_close = "</" DSML "parameter>\n",
    .string_stop = "</" DSML "parameter>",
};

static const ps_pair_form gemma_pairs = {
    .between = ",",
    .string_open = ":" GEMMA_QUOTE,
    .string_close = GEMMA_QUOTE,
    .value_open = ":",
    .string_stop = GEMMA_QUOTE,
    .is_sorted = true,
};

const ps_call_form ps_call_forms[] = {
    {.name = "Qwen XML",
     .sign = "<function=" PS_PROBE_FUNCTION ">",
     .between = "\n",
     .open = "<tool_call>\n<function=",
     .name_end = ">\n",
     .close = "</function>\n</tool_call>",
     .pairs = &xml_pairs,
     .edges = xml_edges},
    {.name = "GLM 4.6",
     .sign = PS_PROBE_FUNCTION "\n<arg_key>",
     .between = "\n",
     .open = "<tool_call>",
     .name_end = "\n",
     .close = "</tool_call>",
     .pairs = &glm_pairs,
     .edges = glm_edges},
    {.name = "GLM 4.7",
     .sign = PS_PROBE_FUNCTION "<arg_key>",
     .open = "<tool_call>",
     .close = "</tool_call>",
     .pairs = &compact_glm_pairs,
     .edges = glm_edges},
    {.name = "DeepSeek V3.1",
     .sign = PS_PROBE_FUNCTION "<｜tool▁sep｜>",
     .calls_open = "<｜tool▁calls▁begin｜>",
     .calls_close = "<｜tool▁calls▁end｜>",
     .open = "<｜tool▁call▁begin｜>",
     .name_end = "<｜tool▁sep｜>",
     .close = "<｜tool▁call▁end｜>",
     .edges = deepseek_edges,
     .after_json = PS_GAP_AFTER_CALL},
    {.name = "DeepSeek V3.2",
     .sign = DSML "invoke name=\"" PS_PROBE_FUNCTION,
     .calls_open = "<" DSML "function_calls>\n",
     .calls_close = "</" DSML "function_calls>",
     .open = "<" DSML "invoke name=\"",
     .name_end = "\">\n",
     .close = "</" DSML "invoke>\n",
     .pairs = &dsml_pairs,
     .edges = dsml_edges},
    {.name = "Mistral Small",
     .sign = PS_PROBE_FUNCTION "[CALL_ID]",
     .open = "[TOOL_CALLS]",
     .id_open = "[CALL_ID]",
     .name_end = "[ARGS]",
     .edges = mistral_edges,
     .after_json = PS_AT_ANSWER},
    {.name = "Ministral",
     .sign = PS_PROBE_FUNCTION "[ARGS]",
     .open = "[TOOL_CALLS]",
     .name_end = "[ARGS]",
     .edges = mistral_edges,
     .after_json = PS_AT_ANSWER},
    {.name = "Mistral Nemo",
     .sign = "[TOOL_CALLS]",
     .calls_open = "[TOOL_CALLS][",
     .between = ", ",
     .calls_close = "]",
     .open = "{\"name\": \"",
     .name_end = "\", \"arguments\": ",
     .id_open = ", \"id\": \"",
     .id_close = "\"",
     .id_follows_arguments = true,
     .close = "}",
     .edges = mistral_list_edges,
     .after_json = PS_GAP_ENVELOPE},
    {.name = "gpt-oss",
     .sign = "to=functions." PS_PROBE_FUNCTION,
     .open = "<|channel|>commentary to=functions.",
     .name_end = " <|constrain|>json<|message|>",
     .edges = harmony_edges,
     .after_json = PS_GAP_AFTER_CALL,
     .is_single = true},
    {.name = "Gemma 4",
     .sign = "<|tool_call>call:" PS_PROBE_FUNCTION,
     .open = "<|tool_call>call:",
     .name_end = "{",
     .close = "}<tool_call|>",
     .pairs = &gemma_pairs,
     .edges = gemma_edges,
     .after_json = PS_GAP_AFTER_CALL},
    {.name = "Granite 3",
     .sign = "<|tool_call|>",
     .calls_open = "<|tool_call|>[",
     .between = ", ",
     .calls_close = "]",
     .open = "{\"name\": \"",
     .name_end = "\", \"arguments\": ",
     .close = "}",
     .edges = granite_edges,
     .after_json = PS_GAP_ENVELOPE},
    {.name = "Llama 3",
     .sign = "{\"name\": \"" PS_PROBE_FUNCTION "\", \"parameters\": {\"" PS_PROBE_KEY,
     .open = "{\"name\": \"",
     .name_end = "\", \"parameters\": ",
     .close = "}",
     .edges = llama_edges,
     .after_json = PS_GAP_ENVELOPE,
     .is_unmarked = true,
     .is_single = true},
    {.name = "Hermes",
     .sign = "<tool_call>",
     .between = "\n",
     .open = "<tool_call>\n{\"name\": \"",
     .name_end = "\", \"arguments\": ",
     .close = "}\n</tool_call>",
     .edges = hermes_edges,
     .after_json = PS_GAP_ENVELOPE},
    {0},
};

const ps_call_form *const ps_hermes_form = &ps_call_forms[PS_COUNT(ps_call_forms) - 2];

/* ---- Reasoning ---- */

static const ps_edge think_edges[] = {
    {PS_AT_OPENING, "<think>", PS_IN_REASONING},
    {PS_IN_REASONING, "</think>", PS_AT_ANSWER},
    {0},
};

static const ps_edge response_edges[] = {
    {PS_AT_OPENING, "<think>", PS_IN_REASONING},
    {PS_IN_REASONING, "</think>", PS_AT_ANSWER},
    {PS_FRESH, "<response>", PS_AT_ANSWER},
    {PS_PROSE, "</response>", PS_AT_ANSWER},
    {0},
};

static const ps_edge bracket_edges[] = {
    {PS_AT_OPENING, "[THINK]", PS_IN_REASONING},
    {PS_IN_REASONING, "[/THINK]", PS_AT_ANSWER},
    {0},
};

static const ps_edge thought_edges[] = {
    {PS_AT_OPENING, "<|channel>thought", PS_IN_REASONING},
    {PS_IN_REASONING, "<channel|>", PS_AT_ANSWER},
    {0},
};

static const ps_edge channel_edges[] = {
    {PS_GAP_HEADER, "<|start|>", PS_IN_HEADER},
    {PS_HEADERS, "<|channel|>", PS_IN_HEADER},
    {PS_GAP_HEADER, "to=", PS_IN_HEADER},
    {PS_IN_HEADER, "<|constrain|>", PS_IN_HEADER},
    {PS_HEADERS, "<|message|>", PS_IN_TEXT}, /* or where the header says */
    {PS_PROSE | PS_IN_REASONING, "<|end|>", PS_GAP_HEADER},
    {0},
};

const ps_reasoning_form ps_reasoning_forms[] = {
    {.sign = "<|channel|>",
     .open = "<|channel|>analysis<|message|>",
     .close = "<|end|>",
     .next = "<|start|>assistant",
     .answer_open = "<|channel|>final<|message|>",
     .forced_end = "<|end|><|start|>assistant<|channel|>final<|message|>",
     .has_headers = true,
     .past = PS_PAST_THINKING,
     .edges = channel_edges},
    {.sign = "<|channel>thought",
     .open = "<|channel>thought",
     .close = "<channel|>",
     .forced_end = "<channel|>",
     .edges = thought_edges},
    {.sign = "[THINK]",
     .open = "[THINK]",
     .close = "[/THINK]",
     .forced_end = "[/THINK]",
     .past = PS_PAST_BLOCK,
     .edges = bracket_edges},
    {.sign = "<response></response>",
     .open = "<think>",
     .close = "</think>",
     .answer_open = "<response>",
     .answer_close = "</response>",
     .forced_end = "</think>",
     .edges = response_edges},
    {.sign = "think>",
     .open = "<think>",
     .close = "</think>",
     .forced_end = "</think>",
     .edges = think_edges},
    {0},
};
