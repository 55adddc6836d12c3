use sandkit::Spec;
use sandkit::interpreter::{CellResult, Interpreter};

const SALES: &str = "month,amount\nJan,3\nFeb,5\nFeb,4\n";
const TOTALS: &str = "import pandas
totals = pandas.read_csv('sales.csv').groupby('month', sort=False).sum().reset_index()
totals";

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let image = std::env::var("IMAGE").unwrap_or_else(|_| "data-analysis".into());
    let backend = sandkit::open("bubblewrap").await?;
    let sandbox = backend.spawn(Spec::image(image)).await?;
    sandbox.files().write("sales.csv", SALES).await?;

    let interpreter = Interpreter::new(&sandbox);
    let totals = interpreter.run(TOTALS).await?;
    if let Some(error) = totals.error {
        return Err(format!("{}: {}", error.name, error.value).into());
    }
    let table = totals.value().and_then(CellResult::table).ok_or("no table")?;
    for row in &table.rows {
        println!("{} {}", row[0], row[1]);
    }

    let chart = interpreter.run("totals.plot.bar(x='month');").await?;
    let png = chart.results.iter().find_map(CellResult::png).ok_or("no chart")?;
    std::fs::write("chart.png", png)?;
    Ok(sandbox.teardown().await?)
}
