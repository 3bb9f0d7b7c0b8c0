/* Completions for bash, zsh and fish: commands, each one's flags, a flag's choices, else files. */
#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "cli/manual.h"

static bool is_subcommand(const ps_command *command)
{
    return strchr(command->name, ' ') != NULL;
}

/* The first row from `row` on that is a flag of the command, or NULL. */
static const ps_setting *next_flag(const ps_command *command, const ps_setting *row)
{
    while (row->name && !ps_setting_is_flag_of(row, command->name))
        row++;
    return row->name ? row : NULL;
}

#define FOR_EACH_FLAG(flag, command)                                                               \
    for (const ps_setting *(flag) = next_flag(command, ps_setting_table); (flag);                  \
         (flag) = next_flag(command, (flag) + 1))

/* What may follow a command's name, each word after a space: its subcommands, or the word that its
 * usage starts with. */
static ps_setting_words next_words(const ps_command *commands, const ps_command *command)
{
    ps_setting_words words = {""};
    if (islower((unsigned char)*command->usage))
        snprintf(words.text, sizeof words.text, " %.*s", (int)strcspn(command->usage, " "),
                 command->usage);
    const size_t size = strlen(command->name);
    for (const ps_command *other = commands; other->name; other++) {
        const size_t used = strlen(words.text);
        if (!strncmp(other->name, command->name, size) && other->name[size] == ' ')
            snprintf(words.text + used, sizeof words.text - used, "%s", other->name + size);
    }
    return words;
}

static void print_choices(const ps_setting *flag)
{
    for (const char *letter = flag->choices; *letter; letter++)
        if (*letter != ',')
            putchar(*letter);
}

/* For use inside single quotes. Each character of `special` gets a backslash. */
static void print_quoted(const char *text, const char *special)
{
    for (; *text; text++) {
        if (*text == '\'')
            printf("'\\''");
        else
            printf("%s%c", strchr(special, *text) ? "\\" : "", *text);
    }
}

/* The branches of a `case` over the words typed so far. Subcommands come first, since a parent's
 * pattern matches them too. */
static void print_branches(const ps_command *commands,
                           void (*print_body)(const ps_command *, const char *next))
{
    for (int subcommands = 1; subcommands >= 0; subcommands--)
        for (const ps_command *command = commands; command->name; command++) {
            if (is_subcommand(command) != subcommands)
                continue;
            printf("    '%s '*)\n", command->name);
            print_body(command, next_words(commands, command).text);
            puts("        ;;");
        }
}

static void print_bash_branch(const ps_command *command, const char *next)
{
    puts("        case $previous in");
    FOR_EACH_FLAG (flag, command) {
        if (flag->type == PS_SETTING_BOOLEAN)
            continue;
        printf("        --%s", flag->name);
        if (flag->short_flag)
            printf("|-%c", flag->short_flag);
        printf(") words='");
        if (flag->choices)
            print_choices(flag);
        puts("' ;;");
    }
    printf("        *) flags='--help");
    FOR_EACH_FLAG (flag, command)
        printf(" --%s", flag->name);
    puts("' ;;\n        esac");
    if (*next)
        printf("        ((COMP_CWORD > 2)) || words='%s'\n", next);
}

void ps_completions_print_bash(const ps_command *commands)
{
    printf("_penstock() {\n"
           "    local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD-1]}\n"
           "    local words= flags= IFS=$' \\n'\n"
           "    # bash cuts --flag=value into three words.\n"
           "    [[ $word != = ]] || word=\n"
           "    [[ $previous != = ]] || previous=${COMP_WORDS[COMP_CWORD-2]}\n"
           "    case \"${COMP_WORDS[*]:1:COMP_CWORD-1} \" in\n"
           "    ' ') flags='--help --version' words='");
    for (const ps_command *command = commands; command->name; command++)
        if (!is_subcommand(command))
            printf(" %s", command->name);
    puts("' ;;");
    print_branches(commands, print_bash_branch);
    puts("    esac\n"
         "    [[ $word != -* ]] || words=$flags\n"
         "    COMPREPLY=($(compgen -W \"$words\" -- \"$word\"))\n"
         "}\n"
         "complete -o default -F _penstock penstock");
}

/* One of _arguments' specifications, after its name. */
static void print_zsh_meaning(const ps_setting *flag)
{
    putchar('[');
    print_quoted(flag->help, "[]:\\");
    putchar(']');
    if (flag->choices) {
        printf(":%s:(", flag->name);
        print_choices(flag);
        putchar(')');
    } else if (flag->type != PS_SETTING_BOOLEAN) {
        printf(":%s:_files", flag->name);
    }
    puts("' \\");
}

static void print_zsh_branch(const ps_command *command, const char *next)
{
    const int n_words = is_subcommand(command) ? 2 : 1;
    printf("        shift %d words\n        ((CURRENT -= %d))\n        _arguments : \\\n", n_words,
           n_words);
    FOR_EACH_FLAG (flag, command) {
        printf("            '*--%s%s", flag->name, flag->type == PS_SETTING_BOOLEAN ? "" : "=");
        print_zsh_meaning(flag);
        if (flag->short_flag) {
            printf("            '*-%c", flag->short_flag);
            print_zsh_meaning(flag);
        }
    }
    if (*next)
        printf("            '1::word:(%s)' \\\n", next);
    printf("            '--help[List the flags]'%s\n", *next ? "" : " '*:file:_files'");
}

void ps_completions_print_zsh(const ps_command *commands)
{
    puts("#compdef penstock\nlocal -a names=(");
    for (const ps_command *command = commands; command->name; command++) {
        if (is_subcommand(command))
            continue;
        printf("    '%s:", command->name);
        print_quoted(command->summary, "\\");
        puts("'");
    }
    puts(")\ncase \"${words[2,CURRENT-1]} \" in\n"
         "    ' ') _arguments : --help --version '1:command:{_describe command names}' ;;");
    print_branches(commands, print_zsh_branch);
    puts("esac");
}

static void print_fish_flag(const ps_command *command, const ps_setting *flag)
{
    printf("complete -c penstock -n '__penstock_is %s' -l %s", command->name, flag->name);
    if (flag->short_flag)
        printf(" -s %c", flag->short_flag);
    if (flag->choices) {
        printf(" -x -a '");
        print_choices(flag);
        putchar('\'');
    } else if (flag->type != PS_SETTING_BOOLEAN) {
        printf(" -r");
    }
    printf(" -d '");
    print_quoted(flag->help, "\\");
    puts("'");
}

void ps_completions_print_fish(const ps_command *commands)
{
    printf("function __penstock_is\n"
           "    set -l words (commandline -opc)\n"
           "    set -l name \"$words[2..3]\"\n"
           "    contains -- $name");
    for (const ps_command *command = commands; command->name; command++)
        if (is_subcommand(command))
            printf(" '%s'", command->name);
    puts("; or set name \"$words[2]\"\n"
         "    test \"$name\" = \"$argv\"\n"
         "end\n"
         "complete -c penstock -l help -d 'List the commands or flags'\n"
         "complete -c penstock -n __penstock_is -l version -d 'Print the version'");
    for (const ps_command *command = commands; command->name; command++) {
        if (!is_subcommand(command)) {
            printf("complete -c penstock -n __penstock_is -f -a %s -d '", command->name);
            print_quoted(command->summary, "\\");
            puts("'");
        }
        const ps_setting_words next = next_words(commands, command);
        if (*next.text)
            printf("complete -c penstock -f -a '%s' "
                   "-n '__penstock_is %s; and test (count (commandline -opc)) = 2'\n",
                   next.text, command->name);
        FOR_EACH_FLAG (flag, command)
            print_fish_flag(command, flag);
    }
}
