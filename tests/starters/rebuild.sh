#!/usr/bin/env bash
# Rebuilds the three starters in OUTPUT/{base,medium,large}. After an interruption, the same command resumes.
#
#     tests/starters/rebuild.sh [--reinforce] COCO FLICKR OUTPUT [TRAIN_OPTION...]
#
# COCO has train2014/, val2014/, annotations/instances_{train,val}2014.json, and Karpathy's dataset_coco.json.
# FLICKR has flickr30k-images/, and Sentences/, Annotations/ and {train,val,test}.txt from Flickr30k Entities.
# Each TRAIN_OPTION is passed to every `compro train`, for example `--set rows=1000` for a trial.
set -euo pipefail

reinforce=false
if [[ ${1-} == --reinforce ]]; then
    reinforce=true
    shift
fi
if (($# < 3)); then
    echo "usage: $0 [--reinforce] COCO FLICKR OUTPUT [TRAIN_OPTION...]" >&2
    exit 2
fi
coco=$(realpath "$1")
flickr=$(realpath "$2")
output=$3
shift 3
train_options=("$@")
mkdir -p "$output"/{features,train,val}
cd "$output"

# Usage: run_once FILE ARGUMENT... Runs compro, unless an earlier run has completed FILE.
run_once() {
    [[ -e $1 ]] || compro "${@:2}"
}

# Usage: extract_features DATASET IMAGES. Also adds the dataset's tables to those of the training run.
extract_features() {
    run_once "features/$1.h5" extract "$2" -o "features/$1.h5" \
        --boxes "$1/train.parquet" --boxes "$1/val.parquet" --boxes "$1/test.parquet"
    cp -p "$1/train.parquet" "train/$1.parquet"
    cp -p "$1/val.parquet" "val/$1.parquet"
}

# Usage: train_model DIRECTORY OPTION...
train_model() {
    run_once "$1/checkpoint.json" train features train --val val -o "$1" \
        --set val_rows=5000 "${@:2}" "${train_options[@]}"
}

run_once coco/train.parquet align "$coco" "$coco/dataset_coco.json" -o coco \
    --annotations "$coco/annotations/instances_train2014.json" --annotations "$coco/annotations/instances_val2014.json"
extract_features coco "$coco"
run_once flickr/train.parquet prepare flickr30k-entities "$flickr" -o flickr
extract_features flickr "$flickr/flickr30k-images"

train_model base --epochs 7
train_model medium --init base/ --size medium --epochs 3 --set sorter_epochs=0
train_model large --init base/ --size large --epochs 3 --set sorter_epochs=0

if $reinforce; then
    for size in base medium large; do
        train_model "$size-reinforce" --init "$size/" --reinforce --set rows=200000 --set sorter_epochs=0
    done
fi
