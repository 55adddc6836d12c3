use sandkit::Spec;
use sandkit::interpreter::Interpreter;

const SALES: &str = "month,amount\nJan,3\nFeb,5\nFeb,4\n";

/// These cells take the place of the code that a model would write.
const CELLS: [&str; 4] = [
    "import csv, statistics; rows = list(csv.DictReader(open('sales.csv')))",
    "sum(int(row['amount']) for row in rows)",
    "rows[0]['price']",
    "statistics.median(int(row['amount']) for row in rows)",
];

#[tokio::main]
async fn main() -> sandkit::Result<()> {
    let backend = sandkit::open("bubblewrap").await?;
    let sandbox = backend.spawn(Spec::image("host")).await?;
    sandbox.files().write("sales.csv", SALES).await?;

    let interpreter = Interpreter::new(&sandbox);
    for cell in CELLS {
        let execution = interpreter.run(cell).await?;
        if let Some(error) = &execution.error {
            println!("error: {} {}", error.name, error.value);
        } else if let Some(value) = execution.text() {
            println!("value: {value}");
        }
    }
    sandbox.teardown().await
}
