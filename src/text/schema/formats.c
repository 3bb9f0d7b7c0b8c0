/* String formats as regular expressions. Each takes the usual spellings and only valid ones. */
#include "text/schema/translate.h"

#define HEX "[0-9a-fA-F]"
#define ALPHANUMERIC "[a-zA-Z0-9]"

#define MULTIPLE_OF_4 "(0[48]|[2468][048]|[13579][26])"
#define DATE                                                                                       \
    "([12]\\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|"                  \
    "(0[13578]|1[02])-31)|([12]\\d" MULTIPLE_OF_4 "|(1[26]|2[048])00)-02-29)"
#define HOUR_MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOUR_MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" HOUR_MINUTE ")"

/* RFC 3339, appendix A, in which no unit between two others may be left out. */
#define N "\\d{1,6}"
#define DURATION_TIME "T(" N "H(" N "M(" N "S)?)?|" N "M(" N "S)?|" N "S)"
#define DURATION_DATE "(" N "Y(" N "M(" N "D)?)?|" N "M(" N "D)?|" N "D)"
#define DURATION "P(" DURATION_DATE "(" DURATION_TIME ")?|" DURATION_TIME "|" N "W)"

#define UUID(version, variant)                                                                     \
    HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"

#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define GROUP HEX "{1,4}"
#define GROUPS(n_more) GROUP "(:" GROUP "){0," #n_more "}"
#define AROUND_GAP(n_before, n_more_after) "(" GROUP ":){" #n_before "}:(" GROUPS(n_more_after) ")?"
#define IPV6                                                                                       \
    "(" GROUP ":){7}(" GROUP "|:)|::(" GROUPS(6) ")?|" AROUND_GAP(1, 5) "|" AROUND_GAP(            \
        2, 4) "|" AROUND_GAP(3, 3) "|" AROUND_GAP(4, 2) "|" AROUND_GAP(5, 1) "|" AROUND_GAP(6, 0)

/* Six labels of 40 stay within a name's 253 characters. */
#define SHORT_LABEL ALPHANUMERIC "([a-zA-Z0-9-]{0,38}" ALPHANUMERIC ")?"
#define LABEL ALPHANUMERIC "+(-" ALPHANUMERIC "+)*"
#define MAILBOX_WORD "[a-zA-Z0-9_%+'-]+"
#define EMAIL MAILBOX_WORD "(\\." MAILBOX_WORD ")*@(" LABEL "\\.)+[a-zA-Z]{2,}"

/* A path and a query, or a fragment, once they have begun. Few states leave room for a length. */
#define URI_TEXT "([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%" HEX HEX ")*"
#define URI_HOST "[a-zA-Z0-9._-]+(:\\d+)?"
#define URI_AFTER_SCHEME "(//" URI_HOST "([/?]" URI_TEXT ")?|(///|[a-zA-Z0-9+])" URI_TEXT ")"
#define URI "[a-z][a-z0-9+.-]*:" URI_AFTER_SCHEME "(#" URI_TEXT ")?"

#define BASE64 "[A-Za-z0-9+/]"
#define BASE64_TEXT "(" BASE64 "{4})*(" BASE64 "{2}==|" BASE64 "{3}=)?"

#define WHOLE(pattern) "^(" pattern ")$"

static const struct {
    const char *name, *pattern;
} formats[] = {
    {"date", WHOLE(DATE)},
    {"time", WHOLE(TIME)},
    {"date-time", WHOLE(DATE "T" TIME)},
    {"duration", WHOLE(DURATION)},
    {"uuid", WHOLE(UUID(HEX, HEX))},
    {"uuid4", WHOLE(UUID("4", "[89abAB]"))},
    {"email", WHOLE(EMAIL)},
    {"hostname", WHOLE(SHORT_LABEL "(\\." SHORT_LABEL "){0,5}")},
    {"ipv4", WHOLE(OCTET "(\\." OCTET "){3}")},
    {"ipv6", WHOLE(IPV6)},
    {"uri", WHOLE(URI)},
    {"byte", WHOLE(BASE64_TEXT)},
    {"base64", WHOLE(BASE64_TEXT)},
    /* These say what a string is for, and nothing of its form. */
    {"binary", ""},
    {"password", ""},
    {"path", ""},
    {"file-path", ""},
    {"directory-path", ""},
};

const char *ps_schema_format_pattern(const char *format)
{
    for (size_t i = 0; i < PS_COUNT(formats); i++)
        if (!strcmp(format, formats[i].name))
            return formats[i].pattern;
    return NULL;
}
