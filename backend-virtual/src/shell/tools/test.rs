//! `test` and `[`. The bundled ones take an empty path for the current folder, and know nothing of hard links.

use std::cmp::Ordering;
use std::sync::Arc;

use bashkit::{Builtin, BuiltinContext, ExecResult, ExecutionPlan, SubCommand, async_trait};

use super::call::{Failure, Result, error, unsupported};
use crate::shell::context::{REFUSAL_EXIT_CODE, ShellContext};
use crate::shell::names;
use crate::shell::script::quote;
use crate::tree::{Content, Inode, LastLink, Node};

pub(super) struct Test {
    pub(super) shell: Arc<ShellContext>,
    pub(super) name: &'static str,
}

#[async_trait]
impl Builtin for Test {
    /// A built-in cannot see arrays, so `[[` answers whether a variable is set.
    async fn execution_plan(&self, call: &BuiltinContext<'_>) -> bashkit::Result<Option<ExecutionPlan>> {
        let words: Vec<_> = call.args.iter().map(String::as_str).collect();
        let condition = match (self.name, &words[..]) {
            ("test", ["-v", name]) | ("[", ["-v", name, "]"]) => format!("[[ -v {} ]]", quote(name)),
            ("test", ["!", "-v", name]) | ("[", ["!", "-v", name, "]"]) => format!("[[ ! -v {} ]]", quote(name)),
            _ => return Ok(None),
        };
        let command = SubCommand {
            name: "eval".into(),
            args: vec![condition],
            stdin: None,
            assignments: Vec::new(),
        };
        Ok(Some(ExecutionPlan::Batch {
            commands: vec![command],
        }))
    }

    async fn execute(&self, call: BuiltinContext<'_>) -> bashkit::Result<ExecResult> {
        let mut words: Vec<_> = call.args.iter().map(String::as_str).collect();
        let result = if self.name == "[" && words.pop() != Some("]") {
            error("missing `]'")
        } else {
            Evaluator {
                shell: &self.shell,
                call: &call,
            }
            .evaluate(&words)
        };
        match result {
            Ok(holds) => Ok(ExecResult::with_code("", (!holds).into())),
            Err(Failure::Error(message)) => Ok(ExecResult::err(format!("bash: {}: {message}\n", self.name), 2)),
            Err(Failure::Unsupported(what)) => {
                Ok(ExecResult::err(self.shell.refuse(self.name, &what), REFUSAL_EXIT_CODE))
            }
            Err(Failure::Interpreter(error)) => Err(error),
        }
    }
}

struct Evaluator<'a> {
    shell: &'a ShellContext,
    call: &'a BuiltinContext<'a>,
}

fn is_unary(word: &str) -> bool {
    word.len() == 2
        && word
            .strip_prefix('-')
            .is_some_and(|letter| "abcdefghkprstuwxGLNOSovRzn".contains(letter))
}

fn is_binary(word: &str) -> bool {
    matches!(
        word,
        "=" | "==" | "!=" | "<" | ">" | "-eq" | "-ne" | "-lt" | "-le" | "-gt" | "-ge" | "-nt" | "-ot" | "-ef"
    )
}

impl Evaluator<'_> {
    /// POSIX decides by the number of words what up to four of them mean, so that an operand may look like an operator.
    fn evaluate(&self, mut words: &[&str]) -> Result<bool> {
        match *words {
            [] => Ok(false),
            [word] => Ok(!word.is_empty()),
            [left, operator, right] if is_binary(operator) => self.binary(left, operator, right),
            [left, "-a", right] => Ok(!left.is_empty() && !right.is_empty()),
            [left, "-o", right] => Ok(!left.is_empty() || !right.is_empty()),
            ["!", ref rest @ ..] if rest.len() <= 3 => Ok(!self.evaluate(rest)?),
            [operator, operand] if is_unary(operator) => self.unary(operator, operand),
            [operator, _] => error(format!("{operator}: unary operator expected")),
            _ => {
                let holds = self.any(&mut words)?;
                if words.is_empty() {
                    Ok(holds)
                } else {
                    error("too many arguments")
                }
            }
        }
    }

    /// Takes terms that are joined by `-a` and `-o`.
    fn any(&self, words: &mut &[&str]) -> Result<bool> {
        let mut any_holds = false;
        let mut all_hold = self.term(words)?;
        while let [operator @ ("-a" | "-o"), rest @ ..] = *words {
            *words = rest;
            if *operator == "-o" {
                any_holds |= std::mem::replace(&mut all_hold, true);
            }
            all_hold &= self.term(words)?;
        }
        Ok(any_holds || all_hold)
    }

    fn term(&self, words: &mut &[&str]) -> Result<bool> {
        let Some(first) = words.split_off_first() else {
            return error("argument expected");
        };
        match (*first, *words) {
            ("!", _) => Ok(!self.term(words)?),
            ("(", _) => {
                let holds = self.any(words)?;
                if words.split_off_first() == Some(&")") {
                    Ok(holds)
                } else {
                    error("`)' expected")
                }
            }
            (left, [operator, right, rest @ ..]) if is_binary(operator) => {
                *words = rest;
                self.binary(left, operator, right)
            }
            (operator, [operand, rest @ ..]) if is_unary(operator) => {
                *words = rest;
                self.unary(operator, operand)
            }
            (word, _) => Ok(!word.is_empty()),
        }
    }

    fn file(&self, name: &str, last_link: LastLink) -> Option<(Inode, Node)> {
        let path = names::resolve(self.call.cwd, name);
        let file = self.shell.with_tree(|tree| {
            tree.inode(&path, last_link)
                .map(|inode| (inode, tree.node(inode).clone()))
        });
        file.ok().filter(|_| !name.is_empty())
    }

    fn unary(&self, operator: &str, operand: &str) -> Result<bool> {
        let last_link = match operator {
            "-z" => return Ok(operand.is_empty()),
            "-n" => return Ok(!operand.is_empty()),
            "-t" => return Ok(false),
            "-v" if self.call.variables.contains_key(operand) || self.call.env.contains_key(operand) => {
                return Ok(true);
            }
            "-v" | "-o" | "-R" | "-N" => return unsupported(format!("the test {operator} {operand}")),
            _ if operand.starts_with("/dev/fd/") || operand.starts_with("/dev/std") => {
                return if matches!(operator, "-e" | "-r" | "-w") {
                    Ok(true)
                } else {
                    unsupported(format!("the test {operator} {operand}"))
                };
            }
            "-h" | "-L" => LastLink::Keep,
            _ => LastLink::Follow,
        };
        let Some((_, node)) = self.file(operand, last_link) else {
            return Ok(false);
        };
        Ok(match operator {
            "-f" => matches!(node.content, Content::File(_)),
            "-d" => node.is_folder(),
            "-c" => matches!(node.content, Content::Device(_)),
            "-h" | "-L" => matches!(node.content, Content::Link(_)),
            "-s" => node.is_folder() || node.size() > 0,
            "-x" => node.is_folder() || node.mode & 0o111 != 0,
            "-u" => node.mode & 0o4000 != 0,
            "-g" => node.mode & 0o2000 != 0,
            "-k" => node.mode & 0o1000 != 0,
            "-b" | "-p" | "-S" => false,
            // Root owns, reads and writes every file.
            _ => true,
        })
    }

    fn binary(&self, left: &str, operator: &str, right: &str) -> Result<bool> {
        let file = |name| self.file(name, LastLink::Follow);
        let time = |name| file(name).map(|(_, node)| node.modified);
        let integer = |word: &str| {
            word.trim()
                .parse::<i64>()
                .or_else(|_| error(format!("{word}: integer expression expected")))
        };
        let wanted: fn(Ordering) -> bool = match operator {
            "=" | "==" => return Ok(left == right),
            "!=" => return Ok(left != right),
            "<" => return Ok(left < right),
            ">" => return Ok(left > right),
            "-nt" => return Ok(time(left) > time(right)),
            "-ot" => return Ok(time(left) < time(right)),
            "-ef" => {
                return Ok(file(left)
                    .zip(file(right))
                    .is_some_and(|(left, right)| left.0 == right.0));
            }
            "-eq" => Ordering::is_eq,
            "-ne" => Ordering::is_ne,
            "-lt" => Ordering::is_lt,
            "-le" => Ordering::is_le,
            "-gt" => Ordering::is_gt,
            _ => Ordering::is_ge,
        };
        Ok(wanted(integer(left)?.cmp(&integer(right)?)))
    }
}
