use sandkit::{Command, Spec};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let backend_name = std::env::var("BACKEND").unwrap_or_else(|_| "bubblewrap".into());
    let image = std::env::var("IMAGE").unwrap_or_else(|_| "host".into());
    let backend = sandkit::open(&backend_name).await?;
    let sandbox = backend.spawn(Spec::image(image)).await?;

    let output = sandbox.exec(Command::shell("echo Hello from $PWD")).await?;
    print!("{}", output.stdout_text());

    let failed = sandbox.exec(Command::shell("echo oops >&2; exit 3")).await?;
    println!("the command {}: {}", failed.outcome, failed.stderr_text().trim());

    let python = Command::new("python3").args(["-c", "print(6 * 7)"]);
    let answer = sandbox.exec(python).await?.check()?;
    print!("{}", answer.stdout_text());

    use sandkit::Upload;

    let files = sandbox.files();
    files.write("notes/todo.txt", "write tests\n").await?;
    print!("{}", files.read_text("notes/todo.txt").await?);

    let upload = Upload::new().gitignore().exclude(".git").exclude("target/");
    files.upload_dir_with(".", "project", upload).await?;
    println!("source: {}", files.exists("project/src/main.rs").await?);
    println!("target: {}", files.exists("project/target").await?);

    use sandkit::LineEvent;

    let count = Command::shell("for n in 1 2 3; do echo step $n; sleep 0.2; done");
    let (_process, events) = sandbox.stream(count).await?;
    let mut lines = events.lines();
    while let Some(event) = lines.next().await {
        match event? {
            LineEvent::Stdout(line) | LineEvent::Stderr(line) => println!("> {line}"),
            LineEvent::Exit(exit) => println!("the loop {}", exit.outcome),
            _ => {}
        }
    }

    let session = sandbox.session().await?;
    session.run("cd notes; export NAME=Ada").await?.check()?;
    print!("{}", session.run("echo $NAME is in $PWD").await?.stdout_text());

    use sandkit::{ErrorKind, Outcome};

    match files.read_text("report.txt").await {
        Ok(report) => println!("{report}"),
        Err(error) if error.kind() == ErrorKind::NotFound => println!("no report yet"),
        Err(error) => return Err(error.into()),
    }

    let slow = Command::shell("sleep 60").timeout(std::time::Duration::from_millis(200));
    if sandbox.exec(slow).await?.outcome == Outcome::TimedOut {
        println!("too slow");
    }

    for (number, clone) in sandbox.fork(2).await?.iter().enumerate() {
        let line = format!("echo idea {number} >>notes/todo.txt; paste -sd, notes/todo.txt");
        print!("{}", clone.exec(Command::shell(line)).await?.stdout_text());
        clone.teardown().await?;
    }
    print!("{}", files.read_text("notes/todo.txt").await?);

    sandbox.teardown().await?;
    Ok(())
}
