/* What to type instead of another program's command or flag. Penstock's word for the same thing is
 * seldom the one that is spelled most like it. */
#ifndef PS_CLI_ADVICE_H
#define PS_CLI_ADVICE_H

/* Penstock's first argument for `word`, such as "download" for "pull", or NULL. */
const char *ps_advice_command(const char *word);
/* A clause to follow "unknown flag LABEL; ", or NULL. `label` has its dashes. */
const char *ps_advice_flag(const char *label);

#endif
