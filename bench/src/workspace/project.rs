//! Makes up a project with the shape of Django's source and a virtual environment.

use std::fs;
use std::io;
use std::path::Path;

/// One part of the project.
struct Part {
    folder: &'static str,
    files: usize,
    files_per_folder: usize,
    file_bytes: usize,
}

const PARTS: [Part; 2] = [
    Part {
        folder: "src",
        files: 6900,
        files_per_folder: 2,
        file_bytes: 6500,
    },
    Part {
        folder: ".venv",
        files: 14_000,
        files_per_folder: 8,
        file_bytes: 12_000,
    },
];
const FOLDERS_PER_PACKAGE: usize = 50;

/// Creates the project as the folder `root`. Blocks.
pub(super) fn create(root: &Path) -> io::Result<()> {
    fs::create_dir(root)?;
    fs::write(root.join(".gitignore"), ".venv/\n*.pyc\n")?;
    for part in PARTS {
        for index in 0..part.files {
            let module = index / part.files_per_folder;
            let folder = root.join(format!(
                "{}/package_{}/module_{module}",
                part.folder,
                module / FOLDERS_PER_PACKAGE
            ));
            fs::create_dir_all(&folder)?;
            let function = format!("def handle_{index}(request):\n    return respond(request, {index})\n\n");
            fs::write(
                folder.join(format!("file_{index}.py")),
                function.repeat(part.file_bytes / function.len()),
            )?;
        }
    }
    Ok(())
}
