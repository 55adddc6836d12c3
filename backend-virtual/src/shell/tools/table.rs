//! Every tool, and the options with which it gives GNU's result. `options` explains the notation.
//!
//! An option belongs here only if it is implemented, or has no effect on this backend in GNU's tool either.

use futures_util::future::BoxFuture;

use super::bundled::Input;
use super::call::{Call, Result};
use super::*;

pub(super) enum Body {
    Own(for<'a> fn(&'a mut Call<'_>) -> BoxFuture<'a, Result>),
    /// The interpreter's tool, in a nested interpreter.
    Bundled(Input),
    /// The interpreter's tool, in the command's own interpreter. It runs other commands, or is also a shell built-in.
    Direct,
}

pub(super) struct Tool {
    pub(super) names: &'static str,
    /// `None` for a tool whose arguments are not options and operands. Such a tool checks them by itself.
    pub(super) options: Option<&'static str>,
    pub(super) body: Body,
}

macro_rules! own {
    ($function:path) => {
        Body::Own(|call| Box::pin($function(call)))
    };
}

const fn tool(names: &'static str, body: Body, options: &'static str) -> Tool {
    Tool {
        names,
        options: Some(options),
        body,
    }
}

const fn raw(names: &'static str, body: Body) -> Tool {
    Tool {
        names,
        options: None,
        body,
    }
}

const TEXT: Body = Body::Bundled(Input::Text);
const BINARY: Body = Body::Bundled(Input::Binary);
const NO_INPUT: Body = Body::Bundled(Input::None);

#[rustfmt::skip]
pub(super) const TOOLS: &[Tool] = &[
    // Text
    tool("awk gawk mawk nawk", own!(bundled::awk), "+ F|field-separator= v|assign= f|file="),
    tool("cat", own!(cat::cat), "A|show-all b|number-nonblank e E|show-ends n|number s|squeeze-blank t T|show-tabs u \
        v|show-nonprinting"),
    tool("column", own!(columns::column), "t|table s|separator= o|output-separator="),
    tool("comm", own!(columns::comm), "1 2 3 nocheck-order output-delimiter= z|zero-terminated"),
    tool("cut", own!(columns::cut), "b|bytes|c|characters= d|delimiter= f|fields= s|only-delimited n complement \
        output-delimiter= z|zero-terminated"),
    tool("envsubst", own!(translate::envsubst), ""),
    tool("expand", TEXT, "t|tabs= i|initial"),
    tool("fold", TEXT, "#w w|width= s|spaces"),
    tool("grep egrep fgrep", own!(grep::grep), "#C E|extended-regexp F|fixed-strings G|basic-regexp P|perl-regexp \
        e|regexp= f|file= i|y|ignore-case no-ignore-case v|invert-match w|word-regexp x|line-regexp c|count \
        l|files-with-matches L|files-without-match m|max-count= o|only-matching q|quiet|silent s|no-messages \
        b|byte-offset H|with-filename h|no-filename label= n|line-number Z|null z|null-data A|after-context= \
        B|before-context= C|context= group-separator= no-group-separator a|text I binary-files= r|recursive \
        R|dereference-recursive include= exclude= exclude-dir= d|directories= color|colour=? line-buffered U|binary"),
    tool("head", own!(head_tail::head), "#n n|lines= c|bytes= q|quiet|silent v|verbose z|zero-terminated"),
    tool("iconv", own!(translate::iconv), "f|from-code= t|to-code= c o|output="),
    tool("join", own!(columns::join), "a= v= e= o= t= 1= 2= j= i|ignore-case header nocheck-order"),
    tool("less", own!(cat::cat), ""),
    tool("nl", own!(cat::nl), "b|body-numbering= n|number-format= s|number-separator= w|number-width= \
        v|starting-line-number= i|line-increment="),
    tool("paste", own!(columns::paste), "d|delimiters= s|serial z|zero-terminated"),
    tool("pr", TEXT, "t|omit-header T|omit-pagination 2 3 4 a|across m|merge w|width= l|length= h|header="),
    tool("rev", own!(cat::rev), ""),
    tool("rg", own!(bundled::rg), "n|line-number N|no-line-number i|ignore-case S|smart-case s|case-sensitive \
        w|word-regexp x|line-regexp v|invert-match F|fixed-strings e|regexp= f|file= l|files-with-matches \
        files-without-match c|count count-matches o|only-matching r|replace= q|quiet m|max-count= A|after-context= \
        B|before-context= C|context= g|glob= iglob= t|type= T|type-not= files hidden no-ignore u|unrestricted \
        H|with-filename I|no-filename heading no-heading color= column vimgrep U|multiline multiline-dotall \
        P|pcre2 max-depth= sort= 0|null no-messages a|text L|follow trim"),
    tool("sed", own!(sed::sed), "n|quiet|silent e|expression= f|file= E|r|regexp-extended i|in-place=? s|separate \
        z|null-data u|unbuffered follow-symlinks"),
    tool("shuf", own!(bundled::shuf), "e|echo i|input-range= n|head-count= o|output= r|repeat z|zero-terminated"),
    tool("sort", own!(bundled::sort), "b|ignore-leading-blanks d|dictionary-order f|ignore-case \
        g|general-numeric-sort h|human-numeric-sort M|month-sort n|numeric-sort r|reverse V|version-sort \
        c|check C k|key= m|merge o|output= s|stable t|field-separator= u|unique z|zero-terminated \
        S|buffer-size= T|temporary-directory= parallel="),
    tool("split", own!(cat::split), "#l l|lines= b|bytes= n|number= a|suffix-length= d|numeric-suffixes \
        additional-suffix="),
    tool("tac", own!(cat::tac), "s|separator="),
    tool("tail", own!(head_tail::tail), "#n n|lines= c|bytes= q|quiet|silent v|verbose z|zero-terminated"),
    tool("tee", own!(cat::tee), "a|append i|ignore-interrupts"),
    tool("tr", own!(translate::tr), "+ c|C|complement d|delete s|squeeze-repeats t|truncate-set1"),
    tool("tsort", TEXT, ""),
    tool("unexpand", TEXT, "a|all t|tabs= first-only"),
    tool("uniq", own!(bundled::uniq), "c|count d|repeated D|all-repeated u|unique i|ignore-case f|skip-fields= s|skip-chars= \
        w|check-chars= z|zero-terminated"),
    tool("wc", own!(sizes::wc), "l|lines w|words m|chars c|bytes L|max-line-length"),

    // Comparison
    tool("cmp", own!(diff::cmp), "s|quiet|silent l|verbose n|bytes="),
    tool("diff", own!(diff::diff), "u U= unified=? p|show-c-function q|brief r|recursive N|new-file s|report-identical-files \
        i|ignore-case w|ignore-all-space b|ignore-space-change Z|ignore-trailing-space strip-trailing-cr a|text \
        x|exclude= L|label= color=? normal"),
    tool("patch", own!(patch::patch), "p|strip= i|input= R|reverse s|silent|quiet dry-run u|unified N|forward \
        f|force t|batch b|backup no-backup-if-mismatch"),

    // Bytes
    tool("base32", own!(bundled::encode_base), "d|decode w|wrap= i|ignore-garbage"),
    tool("base64", own!(bundled::base64), "d|decode w|wrap= i|ignore-garbage"),
    tool("basenc", own!(bundled::encode_base), "d|decode w|wrap= base64 base64url base32 base32hex base16"),
    tool("b2sum md5sum sha1sum sha224sum sha256sum sha384sum sha512sum", own!(bundled::checksum),
        "c|check quiet status strict t|text"),
    tool("shasum", own!(bundled::checksum), "a|algorithm= c|check"),
    tool("cksum sum", own!(bundled::checksum), ""),
    tool("dd", Body::Direct, ""),
    tool("hexdump", own!(hex::hexdump), "C|canonical n|length= s|skip= v|no-squeezing"),
    tool("od", BINARY, "A|address-radix= t|format= N|read-bytes= j|skip-bytes= v|output-duplicates width|w=? a \
        b c d o x"),
    tool("strings", BINARY, "n|bytes= a|all"),
    raw("xxd", own!(hex::xxd)),

    // Archives
    tool("gzip gunzip zcat bzip2 bunzip2 bzcat", own!(compress::compress), "c|stdout|to-stdout d|decompress|uncompress \
        f|force k|keep n|no-name t|test 1|fast 2 3 4 5 6 7 8 9|best"),
    raw("tar", own!(tar::tar)),

    // Files
    raw("chmod", own!(mode::chmod)),
    tool("chown chgrp", own!(identity::chown), "R|recursive h|no-dereference"),
    tool("cp", own!(copy::cp), "a|archive r|R|recursive p preserve=? d P|no-dereference L|dereference H f|force \
        i|interactive n|no-clobber u|update b backup=? S|suffix= l|link s|symbolic-link t|target-directory= \
        T|no-target-directory parents remove-destination v|verbose"),
    tool("du", own!(sizes::du), "a|all s|summarize d|max-depth= c|total h|human-readable b|bytes k m apparent-size \
        x|one-file-system exclude="),
    raw("find", own!(bundled::find)),
    tool("install", own!(copy::install), "c d|directory D m|mode= t|target-directory= T|no-target-directory \
        p|preserve-timestamps v|verbose"),
    tool("ln", own!(copy::ln), "s|symbolic f|force n|no-dereference r|relative b backup=? S|suffix= i|interactive \
        t|target-directory= T|no-target-directory v|verbose"),
    tool("ls", own!(ls::ls), "1 a|all A|almost-all d|directory F|classify p l n|numeric-uid-gid g o G|no-group \
        h|human-readable i|inode L|dereference r|reverse R|recursive S t X sort= m I|ignore= color=? \
        group-directories-first time-style= full-time"),
    tool("mkdir", own!(create::mkdir), "p|parents m|mode= v|verbose"),
    tool("mktemp", own!(create::mktemp), "d|directory u|dry-run p= tmpdir=? t suffix="),
    tool("mv", own!(copy::mv), "f|force i|interactive n|no-clobber u|update b backup=? S|suffix= \
        t|target-directory= T|no-target-directory v|verbose"),
    tool("rm", own!(remove::rm), "f|force i I r|R|recursive d|dir v|verbose preserve-root one-file-system"),
    tool("rmdir", own!(remove::rmdir), "p|parents v|verbose ignore-fail-on-non-empty"),
    tool("stat", own!(stat::stat), "c|format= printf= L|dereference f|file-system"),
    tool("sync", own!(identity::sync), ""),
    raw("test [", Body::Direct),
    tool("touch", own!(create::touch), "a m c|no-create d|date= t= r|reference= h|no-dereference"),
    tool("tree", own!(ls::tree), "a d f F L= I= noreport dirsfirst charset="),
    tool("truncate", NO_INPUT, "s|size= c|no-create r|reference="),
    tool("unlink", own!(remove::unlink), ""),

    // Paths
    tool("basename", own!(paths::basename), "+ a|multiple s|suffix= z|zero"),
    tool("dirname", own!(paths::dirname), "z|zero"),
    tool("readlink", own!(paths::readlink), "f|canonicalize e|canonicalize-existing m|canonicalize-missing \
        n|no-newline z|zero"),
    tool("realpath", own!(paths::realpath), "e|canonicalize-existing m|canonicalize-missing s|strip|no-symlinks \
        relative-to= z|zero"),
    tool("which", own!(paths::which), "a"),

    // Numbers and dates
    tool("date", own!(date::date), "d|date= r|reference= u|utc|universal I|iso-8601=? R|rfc-email rfc-3339="),
    raw("expr", own!(expr::expr)),
    tool("factor", Body::Bundled(Input::Words), ""),
    tool("numfmt", own!(sizes::numfmt), "from= to= suffix= padding="),
    raw("seq", own!(generate::seq)),
    tool("yes", own!(generate::yes), ""),

    // The system
    tool("arch getconf groups logname tty whoami", NO_INPUT, ""),
    tool("nproc", NO_INPUT, "all"),
    tool("hostname", own!(identity::hostname), "s|short f|fqdn"),
    tool("id", own!(identity::id), "u|user g|group G|groups n|name r|real"),
    tool("printenv", Body::Direct, ""),
    tool("uname", NO_INPUT, "a|all s|kernel-name n|nodename r|kernel-release v|kernel-version m|machine \
        o|operating-system"),
    raw("openssl", own!(bundled::openssl)),
    tool("uuidgen", NO_INPUT, "r|random"),

    // Commands that run commands
    raw("bash sh", Body::Direct),
    tool("env", Body::Direct, "+ i|ignore-environment u|unset= C|chdir="),
    tool("make", Body::Direct, "f|file= C|directory= n|dry-run s|silent B|always-make k|keep-going i|ignore-errors \
        q|question j|jobs=? no-print-directory"),
    tool("nice", Body::Direct, "+ n|adjustment="),
    tool("nohup", Body::Direct, "+"),
    tool("xargs", own!(xargs::xargs), "+ 0|null a|arg-file= d|delimiter= I= i|replace=? L= n|max-args= P|max-procs= \
        r|no-run-if-empty t|verbose"),

    // Built-ins that are also programs. `builtins` has those that are this backend's own.
    raw("echo false kill printf pwd sleep timeout true", Body::Direct),
];
