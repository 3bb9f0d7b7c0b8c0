/* The patterns behind the names in tokenizer.ggml.pre. They are those of each model's own
 * tokenizer.json, except where llama.cpp cuts differently: a GGUF file gives that program's ids. */
#include "text/tokenizer/gguf_keys.h"
#include "text/tokenizer/steps.h"

#define CONTRACTION "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define DIGIT "\\p{N}"
#define THREE_DIGITS "\\p{N}{1,3}"

/* GPT-4's pattern, by what it takes for letters and how it groups digits. */
#define WORDS(letters, digits)                                                                     \
    CONTRACTION "|" LEAD "[" letters "]+|" digits "| ?[^\\s\\p{N}" letters "]+[\\r\\n]*|" SPACES

/* GPT-4o's, where a word also ends before a capital. Only ASCII letters have a case here. */
#define LETTER_OR_MARK_BUT(excluded) "[^\\p{N}\\p{P}\\p{S}\\p{Z}\\p{C}" excluded "]"
#define UPPER LETTER_OR_MARK_BUT("a-z")
#define LOWER LETTER_OR_MARK_BUT("A-Z")
#define CASED_WORDS(ending, digits)                                                                \
    LEAD UPPER "*" LOWER "+" ending "|" LEAD UPPER "+" LOWER "*" ending "|" digits                 \
               "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|" SPACES

#define DEEPSEEK_SCRIPTS "[\\x{800}-\\x{9FA5}\\x{AC00}-\\x{D7FF}]+"
/* The letters that have a case, but for some rare and some newer ones. */
#define DEEPSEEK_LETTER                                                                            \
    "[^\\P{L}\\p{Lm}\\p{Lo}\\x{560}-\\x{588}\\x{10C7}-\\x{10FF}\\x{1C80}-\\x{1C8A}"                \
    "\\x{2D00}-\\x{2D2D}\\x{A790}-\\x{AB68}\\x{10570}-\\x{105BC}\\x{16E40}-\\x{1DF2A}]"

static const ps_gguf_splitting splittings[] = {
    {" gpt-2 phi-2 mpt olmo gigachat a.x-4.0 mellum exaone4 trillion granite-docling roberta-bpe "
     "jais jina-v1-en jina-v2-code jina-v2-de jina-v2-es ",
     .patterns = {PS_GPT2_PATTERN}},
    {" smollm starcoder refact command-r codeshell exaone minerva-7b mellum2 ",
     .patterns = {DIGIT, PS_GPT2_PATTERN}},
    {" llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano ",
     .patterns = {WORDS("\\p{L}", THREE_DIGITS)}, .ignore_merges = true, .adds_bos = true},
    {" glm4 glm5 ", .patterns = {WORDS("\\p{L}", THREE_DIGITS)}, .ignore_merges = true},
    {" dbrx smaug-bpe chatglm-bpe ", .patterns = {WORDS("\\p{L}", THREE_DIGITS)}},
    {" qwen2 deepseek-r1-qwen megrez kormo f2llmv2 domyn-edge stablelm2 hunyuan solar-open ",
     .patterns = {WORDS("\\p{L}", DIGIT)}},
    {" qwen35 ", .patterns = {WORDS("\\p{L}\\p{M}", DIGIT)}},
    {" seed-coder ",
     .patterns = {CONTRACTION "|" LEAD "\\p{L}+|" DIGIT "| ?[^\\s\\p{L}\\p{N}]+|" SPACES}},
    {" gpt-4o llama4 kanana2 minimax-m2 ",
     .patterns = {CASED_WORDS("(?:" CONTRACTION ")?", THREE_DIGITS)}},
    {" tekken pixtral nemotron-3.5-embed ", .patterns = {CASED_WORDS("", DIGIT)},
     .ignore_merges = true, .adds_bos = true},
    {" deepseek-v3 hunyuan-dense joyai-llm ",
     .patterns = {THREE_DIGITS, "[\\x{4E00}-\\x{9FA5}\\x{3040}-\\x{30FF}]+",
                  "[!-/:-@\\[-`{-~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
                  "| ?[\\p{P}\\p{S}]+[\\r\\n]*|" SPACES}},
    {" deepseek-coder ",
     .patterns = {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", DEEPSEEK_SCRIPTS, DIGIT}},
    {" deepseek-llm ",
     .patterns = {"[\\r\\n]", "\\s?" DEEPSEEK_LETTER "+",
                  "\\s?[!-/:-~\\x{FF01}-\\x{FF0F}\\x{FF1A}-\\x{FF5E}\\x{2018}-\\x{201F}"
                  "\\x{3000}-\\x{3002}]+",
                  "(?<!\\s)\\s+\\z", DEEPSEEK_SCRIPTS, DIGIT "+"}},
    {" falcon ", .patterns = {"[\\p{P}$+<=>^~|`]+", PS_GPT2_PATTERN, "[0-9]{3}"}},
    /* Files from before the key existed. */
    {" default ", .patterns = {"[\\p{P}$+<=>^~|]+", PS_GPT2_PATTERN, DIGIT "+", "[0-9]{3}"}},
};

const ps_gguf_splitting *ps_gguf_find_splitting(const char *name)
{
    char word[64];
    if (strchr(name, ' ') || snprintf(word, sizeof word, " %s ", name) >= (int)sizeof word)
        return NULL;
    for (size_t i = 0; i < PS_COUNT(splittings); i++)
        if (strstr(splittings[i].names, word))
            return &splittings[i];
    return NULL;
}
