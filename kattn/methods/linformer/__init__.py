from kattn.methods.linformer.method import Linformer as Linformer
